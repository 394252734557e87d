// Delays a word by Cycles clock cycles.
module systolic_delay #(
  parameter int Width  = 16,
  parameter int Cycles = 1  // at least 1
) (
  input  logic             clk_i,
  input  logic [Width-1:0] x_i,
  output logic [Width-1:0] x_o
);
  logic [Cycles-1:0][Width-1:0] line_d, line_q;

  assign {x_o, line_d} = {line_q, x_i};

  always_ff @(posedge clk_i) line_q <= line_d;
endmodule
