// Multiplies the significands exactly, and adds the exponents.
module fma_multiply #(
  parameter int ExpBits   = 8,
  parameter int SigBits   = 8,
  parameter int TopBits   = 9,
  parameter int TopOffset = -116
) (
  input  logic        [ExpBits-1:0]   a_exp_i, b_exp_i,
  input  logic        [SigBits-1:0]   a_sig_i, b_sig_i,
  output logic        [2*SigBits-1:0] product_o,     // | 2 integer bits | fraction |
  output logic signed [TopBits:0]     product_top_o  // biased exponent of the window's top bit
);
  localparam int SignedBits = TopBits + 1;

  assign product_o     = a_sig_i * b_sig_i;
  assign product_top_o = SignedBits'(a_exp_i) + SignedBits'(b_exp_i) + SignedBits'(TopOffset);
endmodule
