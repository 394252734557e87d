// Keeps an element's running sum, and offers it, or +0, as the next addend.
module systolic_accumulator #(
  parameter int Width = 32
) (
  input  logic             clk_i,
  input  logic             valid_i,
  input  logic             first_i,
  input  logic [Width-1:0] sum_i,
  output logic [Width-1:0] addend_o,
  output logic [Width-1:0] total_o
);
  logic [Width-1:0] total_d, total_q;

  assign addend_o = first_i ? '0 : total_q;
  assign total_d  = valid_i ? sum_i : total_q;
  assign total_o  = total_q;

  always_ff @(posedge clk_i) total_q <= total_d;
endmodule
