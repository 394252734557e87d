// A tensor core's dot product, y = a[0] * b[0] + ... + c, with c and y in FP32.
//
// Products are exact and stay unnormalised: a product's exponent is the sum of its factors'. Every
// term's magnitude is aligned to the largest exponent and cut to FracBits fraction bits. The terms
// are then added exactly, and the sum is truncated toward zero to ResultFracBits fraction bits.
//
//   GPU, operands          Products  FracBits  ResultFracBits  MinExp
//   H100, FP16 and BF16    16        25        23              -133
//   H100, E4M3 and E5M2    32        13        13              -133
//   A100, FP16 and BF16    8         24        23              -132
//
// The arithmetic matches results that Khattak and Mikaitis recorded on those GPUs ("Accurate Models
// of NVIDIA Tensor Cores", doi 10.1145/3830409); the circuit is ours, not NVIDIA's. The records we
// compare with have operands near N(0, 1), and c = 0 with FP8. Beyond them we follow MMA-Sim,
// Microsoft's bit-accurate model of the same GPUs, and have not checked against a GPU ourselves:
//
// - A NaN operand, 0 * Inf, or infinite terms of both signs give NaN, whose pattern is always
//   0x7fffffff. Otherwise an infinite term gives Inf of its sign.
// - A product never overflows by itself. A sum of 2 ** 128 or more gives Inf, although truncation
//   under IEEE 754 would give the largest number.
// - Nothing is flushed. A subnormal operand keeps its leading zeros and counts with its format's
//   smallest normal exponent. A subnormal result is cut ResultFracBits places below 2 ** -126.
// - A zero product or a zero c has no part in the largest exponent.
// - The largest exponent counts as MinExp if it is lower, which only BF16 products can be.
// - The result is never -0. It is +0 if the aligned terms add up to zero, even when every term is
//   -0, and also if a negative sum is too small for a subnormal.
// - With FP8 operands c is a term like any other, so it too keeps only FracBits fraction bits.
//
// This module holds wires only, so that every gate belongs to one named stage. A level is an
// exponent minus MinExp. FracBits must be at least 2 * ManBits and ResultFracBits, ResultFracBits
// at most 23, and MinExp at most -126.
module tensor_dot #(
  parameter  int ExpBits        = 8,
  parameter  int ManBits        = 7,
  parameter  bit HasInf         = 1'b1,
  parameter  int Products       = 16,
  parameter  int FracBits       = 25,
  parameter  int ResultFracBits = 23,
  parameter  int MinExp         = -133,
  localparam int Width          = 1 + ExpBits + ManBits
) (
  input  logic [Products-1:0][Width-1:0] a_i,
  input  logic [Products-1:0][Width-1:0] b_i,
  input  logic [31:0]                    c_i,
  output logic [31:0]                    y_o
);
  localparam int SigBits   = ManBits + 1;  // the hidden bit joins the stored ones
  localparam int Bias      = 2 ** (ExpBits - 1) - 1;
  localparam int CFracBits = FracBits < 23 ? FracBits : 23;

  // The sum must hold the largest products and a c just below 2. Even at level 0, its top bit must
  // reach the subnormals' top bit, 2 ** -127, since normalising only shifts left.
  localparam longint TopSig = 2 ** SigBits - 1;
  localparam longint TopSum = (Products * TopSig * TopSig >> 2 * ManBits) + 2;  // integer part

  localparam int CarryBits = $clog2(TopSum + 1);
  localparam int IntBits   = CarryBits > -126 - MinExp ? CarryBits : -126 - MinExp;
  localparam int SumBits   = IntBits + FracBits;

  localparam int TopProductExp = 2 * (2 ** ExpBits - 1 - Bias);
  localparam int TopExp        = TopProductExp > 128 ? TopProductExp : 128;
  localparam int MaxExpBits    = $clog2(TopExp + 2 * Bias + 1);
  localparam int LevelBits     = $clog2(TopExp + 127 + IntBits + 1);  // holds y's exponent too

  logic [Products-1:0][ExpBits-1:0] a_exp, b_exp;
  logic [Products-1:0][SigBits-1:0] a_sig, b_sig;
  logic [Products-1:0]              product_sign, product_zero;
  logic [LevelBits-1:0]             c_level;
  logic [CFracBits:0]               c_sig;
  logic                             c_sign, is_nan, is_inf, inf_sign;

  tensor_unpack #(
    .ExpBits(ExpBits), .ManBits(ManBits), .HasInf(HasInf), .Products(Products),
    .MinExp(MinExp), .LevelBits(LevelBits), .CFracBits(CFracBits)
  ) unpack (
    .a_i, .b_i, .c_i,
    .a_exp_o(a_exp), .b_exp_o(b_exp), .a_sig_o(a_sig), .b_sig_o(b_sig),
    .product_sign_o(product_sign), .product_zero_o(product_zero),
    .c_sign_o(c_sign), .c_level_o(c_level), .c_sig_o(c_sig),
    .is_nan_o(is_nan), .is_inf_o(is_inf), .inf_sign_o(inf_sign)
  );

  logic [Products-1:0][ExpBits:0]    product_exp;
  logic [Products-1:0][FracBits+1:0] product_term;  // | 2 integer bits | FracBits |
  logic [FracBits:0]                 c_term;        // | 1 integer bit | FracBits |
  logic [MaxExpBits-1:0]             max_exp;
  logic [LevelBits-1:0]              max_level;

  for (genvar k = 0; k < Products; k++) begin : g_product
    logic [2*SigBits-1:0] sig;

    tensor_multiply #(.ExpBits(ExpBits), .SigBits(SigBits)) multiply (
      .a_exp_i(a_exp[k]), .b_exp_i(b_exp[k]), .a_sig_i(a_sig[k]), .b_sig_i(b_sig[k]),
      .is_zero_i(product_zero[k]), .sig_o(sig), .exp_o(product_exp[k])
    );

    tensor_align #(
      .ExpBits(ExpBits + 1), .MaxExpBits(MaxExpBits), .SigBits(2 * SigBits), .TermBits(FracBits + 2)
    ) align (
      .sig_i(sig), .exp_i(product_exp[k]), .max_exp_i(max_exp), .term_o(product_term[k])
    );
  end

  tensor_max_exponent #(
    .Products(Products), .ExpBits(ExpBits + 1), .MaxExpBits(MaxExpBits), .LevelBits(LevelBits),
    .ExpToLevel(-2 * Bias - MinExp)
  ) max_exponent (
    .product_exp_i(product_exp), .c_level_i(c_level), .max_level_o(max_level), .max_exp_o(max_exp)
  );

  if (1) begin : g_addend
    tensor_align #(
      .ExpBits(LevelBits), .MaxExpBits(LevelBits), .SigBits(CFracBits + 1), .TermBits(FracBits + 1)
    ) align (
      .sig_i(c_sig), .exp_i(c_level), .max_exp_i(max_level), .term_o(c_term)
    );
  end

  logic [SumBits-1:0] sum;  // | IntBits | FracBits |
  logic               sum_sign;

  tensor_add #(.Products(Products), .FracBits(FracBits), .SumBits(SumBits)) add (
    .product_i(product_term), .product_sign_i(product_sign), .c_i(c_term), .c_sign_i(c_sign),
    .sum_o(sum), .sign_o(sum_sign)
  );

  logic [LevelBits-1:0]      exponent;
  logic [ResultFracBits-1:0] mantissa;

  tensor_normalise #(
    .ManBits(ResultFracBits), .SumBits(SumBits), .LevelBits(LevelBits),
    .LevelToTop(MinExp + 127 + IntBits - 1)
  ) normalise (
    .sum_i(sum), .max_level_i(max_level), .exponent_o(exponent), .mantissa_o(mantissa)
  );

  tensor_truncate #(.ExpBits(LevelBits), .ManBits(ResultFracBits)) truncate (
    .sign_i(sum_sign), .exponent_i(exponent), .mantissa_i(mantissa),
    .is_nan_i(is_nan), .is_inf_i(is_inf), .inf_sign_i(inf_sign), .y_o
  );
endmodule
