// Every kind of state, with checks and delays that only a simulator reads.
interface link_if;
  logic [3:0] data = 4'h9;
  modport source(output data);
  modport sink(input data);
endinterface

module producer (input clk, input [3:0] d, link_if.source link);
  always_ff @(posedge clk) link.data <= link.data + d;
endmodule

module consumer (link_if link, output [3:0] seen);
  assign seen = link.data * 3;
endmodule

module registers #(parameter Rom = "squares.hex") (
  input clk, rst_n, set, enable,
  input [3:0] d,
  input [2:0] address, other,
  output reg [3:0] counter, both, unreset, late,
  output reg [3:0] started = 4'b0110,
  output [3:0] linked, stored, filed,
  output [7:0] square,
  output reg [1:0] state
);
  link_if link ();
  producer u_producer (.clk, .d, .link);
  consumer u_consumer (.link, .seen(linked));

  wire inverse = ~clk, again = ~inverse;
  always @(posedge again or negedge rst_n)
    if (!rst_n) counter <= 4'd5;
    else if (enable) begin
      counter <= #1 counter + d;
      unreset <= counter;
    end

  always @(posedge clk or negedge rst_n or posedge set) begin : set_and_reset
    if (!rst_n) both <= 4'h1;
    else if (set) begin
      both <= 4'hc;
    end else both <= both ^ d;
  end

  reg [1:0] settled;  // a reset that is active from power-up, with no edge
  always @(posedge clk or negedge rst_n) if (!rst_n) settled <= 0; else settled <= {settled[0], 1'b1};
  always @(posedge clk or negedge settled[1]) if (!settled[1]) late <= 4'ha; else late <= late + d;

  reg [3:0] words[1:6];
  reg [7:0] rom[8];
  reg [3:0] file[4];
  initial begin
    for (int i = 1; i <= 6; i++) words[i] = 4'(i);
    $readmemh(Rom, rom);
  end
  always @(posedge clk) begin
    started <= {started[2:0], d[0]};
    if (enable) words[address] <= d;
    if (d[0]) words[other][2:1] <= 2'b10;
    if (d == 3) $display("three at %t", $time);
    if (d == 4) $error("four");
    if (d == 5) $finish;
    assert (d != 6) else $fatal(1, "six");
  end
  assign stored = words[other], square = rom[address];

  always_ff @(posedge clk, negedge rst_n)
    if (~rst_n) file <= '{default: 4'h3};
    else if (enable) file[address[1:0]] <= d;
  assign filed = file[other[1:0]];

  always @(posedge inverse ^ 1'b1)
    case (state)
      0: if (enable) state <= 1;
      1: state <= d[1:0];
      default: state <= 0;
    endcase
  never_seven: assert property (@(posedge clk) d != 7);
endmodule
