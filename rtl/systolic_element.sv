// One processing element. Its operand registers feed both its own arithmetic and its neighbours,
// so a fault in one of them reaches the rest of the row or column.
//
// This module holds wires only, so that every gate belongs to one named stage.
module systolic_element #(
  parameter  int ExpBits = 8,
  parameter  int ManBits = 7,
  parameter  bit HasInf  = 1'b1,
  localparam int Width   = 1 + ExpBits + ManBits
) (
  input  logic             clk_i,
  input  logic             valid_i, first_i,
  input  logic [Width-1:0] a_i, b_i,
  output logic             valid_o, first_o,
  output logic [Width-1:0] a_o, b_o,
  output logic [31:0]      total_o  // FP32
);
  systolic_delay #(.Width(Width)) operand_a (.clk_i, .x_i(a_i), .x_o(a_o));
  systolic_delay #(.Width(Width)) operand_b (.clk_i, .x_i(b_i), .x_o(b_o));
  systolic_delay #(.Width(2)) control (.clk_i, .x_i({valid_i, first_i}), .x_o({valid_o, first_o}));

  logic [31:0] addend, sum;

  fma #(
    .ExpBits(ExpBits), .ManBits(ManBits), .HasInf(HasInf),
    .AccExpBits(8), .AccManBits(23), .AccHasInf(1'b1)
  ) mac (
    .a_i(a_o), .b_i(b_o), .c_i(addend), .y_o(sum)
  );

  systolic_accumulator #(.Width(32)) accumulator (
    .clk_i, .valid_i(valid_o), .first_i(first_o), .sum_i(sum), .addend_o(addend), .total_o
  );
endmodule
