// Splits the operands into exponents and significands, and decides whether NaN or Inf wins.
module fma_unpack #(
  parameter int ExpBits    = 8,
  parameter int ManBits    = 7,
  parameter bit HasInf     = 1'b1,
  parameter int AccExpBits = 8,
  parameter int AccManBits = 7,
  parameter bit AccHasInf  = 1'b1
) (
  input  logic [ExpBits+ManBits:0]       a_i, b_i,
  input  logic [AccExpBits+AccManBits:0] c_i,
  output logic [ExpBits-1:0]             a_exp_o, b_exp_o,
  output logic [ManBits:0]               a_sig_o, b_sig_o,
  output logic [AccExpBits-1:0]          c_exp_o,
  output logic [AccManBits:0]            c_sig_o,
  output logic                           product_sign_o,
  output logic                           product_zero_o,
  output logic                           subtract_o,  // product and addend differ in sign
  output logic                           is_nan_o,
  output logic                           is_inf_o,    // ignored when is_nan_o is set
  output logic                           inf_sign_o
);
  logic a_sign, b_sign, c_sign, a_inf, b_inf, c_inf, a_nan, b_nan, c_nan, product_inf;

  float_fields #(.ExpBits(ExpBits), .ManBits(ManBits), .HasInf(HasInf)) a (
    .x_i(a_i), .sign_o(a_sign), .exp_o(a_exp_o), .sig_o(a_sig_o), .is_inf_o(a_inf), .is_nan_o(a_nan)
  );
  float_fields #(.ExpBits(ExpBits), .ManBits(ManBits), .HasInf(HasInf)) b (
    .x_i(b_i), .sign_o(b_sign), .exp_o(b_exp_o), .sig_o(b_sig_o), .is_inf_o(b_inf), .is_nan_o(b_nan)
  );
  float_fields #(.ExpBits(AccExpBits), .ManBits(AccManBits), .HasInf(AccHasInf)) c (
    .x_i(c_i), .sign_o(c_sign), .exp_o(c_exp_o), .sig_o(c_sig_o), .is_inf_o(c_inf), .is_nan_o(c_nan)
  );

  assign product_sign_o = a_sign ^ b_sign;
  assign product_zero_o = a_sig_o == '0 || b_sig_o == '0;
  assign product_inf    = a_inf || b_inf;
  assign subtract_o     = product_sign_o ^ c_sign;

  // Besides a NaN operand, the invalid cases are 0 * Inf and Inf - Inf.
  assign is_nan_o = a_nan || b_nan || c_nan
      || (product_inf && (product_zero_o || (c_inf && subtract_o)));
  assign is_inf_o   = product_inf || c_inf;
  assign inf_sign_o = product_inf ? product_sign_o : c_sign;
endmodule
