// Inverts the take lines for the cells' hold logic. As a stage of its own it is sure to lie after
// them, so that one fault on a take line opens or shuts its word as a whole.
module sram_hold_lines #(
  parameter int Lines = 64
) (
  input  logic [Lines-1:0] take_i,
  output logic [Lines-1:0] hold_o
);
  assign hold_o = ~take_i;
endmodule
