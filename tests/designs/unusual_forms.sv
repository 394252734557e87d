// Resets, initial values and ports in forms that Yosys reads only once they are rewritten.
interface control; logic rst_n; endinterface

module table_of #(parameter int Scale = 1) (input [2:0] a, output [7:0] y);
  real step = 0.4;
  real angle;
  logic [7:0] wave [2][4];
  function real scaled(input real x); scaled = Scale * $sin(x); endfunction
  initial
    for (int row = 0; row < 2; row++)
      for (int column = 0; column < 4; column++) begin
        angle = step * (4 * row + column);
        wave[row][column] = $rtoi(scaled(angle)) + $clog2(column + 1);
      end
  assign y = wave[a[2]][a[1:0]];
endmodule

module joined (.x({\x[3] , \x[2] , low}), e, .z({\z[1] , \z[0] }));
  input \x[3] , e, \x[2] ;
  input [1:0] low;
  output \z[1] ;
  output reg \z[0] ;
  wire \z[1] ;
  assign \z[1] = \x[3] & low[0] | e;
  always @* \z[0] = \x[2] ^ low[1];
endmodule

module unusual_forms #(parameter logic Active = 1'b0) (
  input clk, rst, rst_n, set, clear, enable,
  input [3:0] d,
  output logic [3:0] q [16],
  output logic [7:0] small_wave, large_wave,
  output [1:0] z
);
  logic [3:0] last, either, choice, swapped, by_case, by_level, masked, kept, both, only, looped;
  logic [3:0] through, member, counter, word;
  logic [3:0] partly = 4'd4;
  control bus ();
  assign bus.rst_n = rst_n;

  always @(posedge clk or posedge rst) begin : named
    if (enable) begin : inner last <= last + d; end : inner
    if (rst) last <= 4'd9;
  end
  always_ff @(posedge clk, negedge rst_n)
    if (clear || !rst_n) either <= 4'd3;
    else if (enable) begin either <= d; kept <= kept ^ d; end
  always @(posedge rst or posedge clk) choice <= rst ? 4'd6 : clear ? 4'd1 : choice - d;
  always @(posedge clk or negedge rst_n) if (rst_n) swapped <= d; else swapped <= 4'd12;
  always @(posedge clk or posedge rst)
    case (rst)
      1'b1: by_case <= 4'd5;
      default: by_case <= by_case ^ d;
    endcase
  always @(posedge clk or negedge rst_n) if (rst_n != Active) by_level <= d; else by_level <= 4'd7;
  always @(posedge clk or negedge rst_n) masked <= (masked + d) & {4{rst_n}};
  always @(posedge clk or posedge set or negedge rst_n) begin
    both <= d;
    if (set) both <= 4'd15;
    if (!rst_n) both <= 4'd2;
  end
  always @(posedge clk or posedge rst) begin
    if (rst) only <= 4'd4;
    if (!rst && enable) only <= d;
  end
  for (genvar i = 0; i < 4; i++)
    always @(posedge clk or posedge rst) if (rst | clear) looped[i] <= i[0]; else looped[i] <= d[i];
  always @(posedge clk or posedge rst) begin
    automatic logic [3:0] next = through + d;
    if (rst) next = 4'd10;
    through <= next;
  end
  always @(posedge clk or negedge bus.rst_n) member <= bus.rst_n ? d : 4'd11;
  always @(posedge clk or posedge rst) if (rst) partly <= 4'd9; else partly[1:0] <= d[1:0];

  logic [3:0] words [4];
  logic unused = &{d, clear};
  initial begin
    counter <= 4'd13;
    for (int i = 0; i < 4; i++) words[i] <= 4'(i + 5);
  end
  always @(posedge clk) counter <= counter + d;
  always @(posedge clk)
    if (clear && enable) for (int i = 0; i < 4; i++) words[i] = 0;
    else begin words[d[1:0]] <= d ^ counter; word <= words[d[3:2]]; end

  table_of #(20) narrow (d[2:0], small_wave);
  table_of #(200) wide (d[2:0], large_wave);
  joined ports (.x(d), .e(clear), .z(z));

  assign q = '{last, either, choice, swapped, by_case, by_level, masked, kept, both, only, looped,
               through, member, counter, word, partly};
endmodule
