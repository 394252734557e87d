// Splits the operands into exponents and significands, and decides whether NaN or Inf wins.
module tensor_unpack #(
  parameter int ExpBits   = 8,
  parameter int ManBits   = 7,
  parameter bit HasInf    = 1'b1,
  parameter int Products  = 16,
  parameter int MinExp    = -133,
  parameter int LevelBits = 9,
  parameter int CFracBits = 23
) (
  input  logic [Products-1:0][ExpBits+ManBits:0] a_i, b_i,
  input  logic [31:0]                            c_i,
  output logic [Products-1:0][ExpBits-1:0]       a_exp_o, b_exp_o,
  output logic [Products-1:0][ManBits:0]         a_sig_o, b_sig_o,
  output logic [Products-1:0]                    product_sign_o,
  output logic [Products-1:0]                    product_zero_o,
  output logic                                   c_sign_o,
  output logic [LevelBits-1:0]                   c_level_o,  // 0 if c is zero
  output logic [CFracBits:0]                     c_sig_o,    // the bits that alignment can keep
  output logic                                   is_nan_o,
  output logic                                   is_inf_o,   // ignored when is_nan_o is set
  output logic                                   inf_sign_o
);
  logic [Products-1:0] product_nan, product_inf;

  for (genvar k = 0; k < Products; k++) begin : g_factors
    logic a_sign, b_sign, a_inf, b_inf, a_nan, b_nan;

    float_fields #(.ExpBits(ExpBits), .ManBits(ManBits), .HasInf(HasInf)) a (
      .x_i(a_i[k]), .sign_o(a_sign), .exp_o(a_exp_o[k]), .sig_o(a_sig_o[k]),
      .is_inf_o(a_inf), .is_nan_o(a_nan)
    );
    float_fields #(.ExpBits(ExpBits), .ManBits(ManBits), .HasInf(HasInf)) b (
      .x_i(b_i[k]), .sign_o(b_sign), .exp_o(b_exp_o[k]), .sig_o(b_sig_o[k]),
      .is_inf_o(b_inf), .is_nan_o(b_nan)
    );

    assign product_sign_o[k] = a_sign ^ b_sign;
    assign product_zero_o[k] = a_sig_o[k] == '0 || b_sig_o[k] == '0;
    assign product_inf[k]    = a_inf || b_inf;
    assign product_nan[k]    = a_nan || b_nan || (product_inf[k] && product_zero_o[k]);
  end

  logic [7:0]  c_exp;
  logic [23:0] c_sig;
  logic        c_inf, c_nan, plus_inf, minus_inf;

  float_fields #(.ExpBits(8), .ManBits(23), .HasInf(1'b1)) c (
    .x_i(c_i), .sign_o(c_sign_o), .exp_o(c_exp), .sig_o(c_sig), .is_inf_o(c_inf), .is_nan_o(c_nan)
  );

  assign c_level_o = c_sig == '0 ? '0 : LevelBits'(c_exp) + LevelBits'(-127 - MinExp);
  assign c_sig_o   = c_sig[23-:CFracBits+1];

  assign plus_inf   = |({c_inf, product_inf} & ~{c_sign_o, product_sign_o});
  assign minus_inf  = |({c_inf, product_inf} & {c_sign_o, product_sign_o});
  assign is_nan_o   = c_nan || product_nan != '0 || (plus_inf && minus_inf);
  assign is_inf_o   = plus_inf || minus_inf;
  assign inf_sign_o = minus_inf;
endmodule
