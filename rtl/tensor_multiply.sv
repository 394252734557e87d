// Multiplies two significands exactly, and adds their exponents. The product is not normalised.
module tensor_multiply #(
  parameter int ExpBits = 8,
  parameter int SigBits = 8
) (
  input  logic [ExpBits-1:0]   a_exp_i, b_exp_i,
  input  logic [SigBits-1:0]   a_sig_i, b_sig_i,
  input  logic                 is_zero_i,
  output logic [2*SigBits-1:0] sig_o,  // | 2 integer bits | fraction |
  output logic [ExpBits:0]     exp_o   // carries both biases; 0 for a zero, otherwise at least 2
);
  assign sig_o = a_sig_i * b_sig_i;
  assign exp_o = is_zero_i ? '0 : {1'b0, a_exp_i} + {1'b0, b_exp_i};
endmodule
