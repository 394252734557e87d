// Fused multiply-add, y = a * b + c, rounded once to nearest, ties to even.
//
// c and y have the accumulator's format, which is that of a and b unless a wider one is given.
// Subnormals and signed zeros follow IEEE 754. Every NaN result is one positive quiet NaN.
// With HasInf = 0 the format is OCP E4M3: only the all-ones magnitude is special (NaN), and a
// result that rounds past the largest number becomes that NaN.
//
// This module holds wires only, so that every gate belongs to one named stage. The stages work
// in a window of SumBits bits:
//
//   | addend, before its shift: AccSigBits | gap: 2 | product: 2*SigBits | GuardBits | sticky: 1 |
//
// The gap keeps the product below a quarter of an unshifted addend's last place. The guard bits
// reach the rounding bit even when subnormal operands leave the product few significant bits.
module fma #(
  parameter  int ExpBits    = 8,
  parameter  int ManBits    = 7,
  parameter  bit HasInf     = 1'b1,
  parameter  int AccExpBits = ExpBits,
  parameter  int AccManBits = ManBits,
  parameter  bit AccHasInf  = HasInf,
  localparam int Width      = 1 + ExpBits + ManBits,
  localparam int AccWidth   = 1 + AccExpBits + AccManBits
) (
  input  logic [Width-1:0]    a_i,
  input  logic [Width-1:0]    b_i,
  input  logic [AccWidth-1:0] c_i,
  output logic [AccWidth-1:0] y_o
);
  localparam int SigBits    = ManBits + 1;  // the hidden bit joins the stored ones
  localparam int AccSigBits = AccManBits + 1;
  // Only with a wider exponent can the product of two subnormals be a normal number.
  localparam int GuardBits = AccExpBits > ExpBits ? AccSigBits + 1 : AccSigBits - SigBits + 2;
  localparam int SumBits   = AccSigBits + 2 + 2 * SigBits + GuardBits + 1;

  localparam int Bias    = 2 ** (ExpBits - 1) - 1;
  localparam int AccBias = 2 ** (AccExpBits - 1) - 1;
  // The window's top bit lies AccSigBits + 3 places above the product's units bit.
  localparam int TopOffset  = AccSigBits + 3 + AccBias - 2 * Bias;
  localparam int ProductTop = 2 * (2 ** ExpBits - 1) + TopOffset;
  localparam int TopBits    = ProductTop < 2 ** AccExpBits ? AccExpBits : $clog2(ProductTop + 2);

  logic [ExpBits-1:0]    a_exp, b_exp;
  logic [SigBits-1:0]    a_sig, b_sig;
  logic [AccExpBits-1:0] c_exp;
  logic [AccSigBits-1:0] c_sig;
  logic product_sign, product_zero, subtract, is_nan, is_inf, inf_sign;

  fma_unpack #(
    .ExpBits(ExpBits), .ManBits(ManBits), .HasInf(HasInf),
    .AccExpBits(AccExpBits), .AccManBits(AccManBits), .AccHasInf(AccHasInf)
  ) unpack (
    .a_i, .b_i, .c_i,
    .a_exp_o(a_exp), .b_exp_o(b_exp), .c_exp_o(c_exp),
    .a_sig_o(a_sig), .b_sig_o(b_sig), .c_sig_o(c_sig),
    .product_sign_o(product_sign), .product_zero_o(product_zero), .subtract_o(subtract),
    .is_nan_o(is_nan), .is_inf_o(is_inf), .inf_sign_o(inf_sign)
  );

  logic        [2*SigBits-1:0] product;
  logic signed [TopBits:0]     product_top;

  fma_multiply #(
    .ExpBits(ExpBits), .SigBits(SigBits), .TopBits(TopBits), .TopOffset(TopOffset)
  ) multiply (
    .a_exp_i(a_exp), .b_exp_i(b_exp), .a_sig_i(a_sig), .b_sig_i(b_sig),
    .product_o(product), .product_top_o(product_top)
  );

  logic [SumBits-1:0] addend;
  logic [TopBits-1:0] top_exp;

  fma_align #(
    .ExpBits(AccExpBits), .SigBits(AccSigBits), .SumBits(SumBits), .TopBits(TopBits)
  ) align (
    .c_exp_i(c_exp), .c_sig_i(c_sig), .product_top_i(product_top), .product_zero_i(product_zero),
    .addend_o(addend), .top_exp_o(top_exp)
  );

  logic [SumBits-1:0] sum;
  logic               sum_sign;

  fma_add #(.SigBits(SigBits), .GuardBits(GuardBits), .SumBits(SumBits)) add (
    .product_i(product), .addend_i(addend), .product_sign_i(product_sign), .subtract_i(subtract),
    .sum_o(sum), .sign_o(sum_sign)
  );

  logic [TopBits-1:0]    exponent;
  logic [AccManBits-1:0] mantissa;
  logic                  round_bit, sticky, sum_zero;

  fma_normalise #(.ManBits(AccManBits), .SumBits(SumBits), .TopBits(TopBits)) normalise (
    .sum_i(sum), .top_exp_i(top_exp),
    .exponent_o(exponent), .mantissa_o(mantissa), .round_bit_o(round_bit), .sticky_o(sticky),
    .sum_zero_o(sum_zero)
  );

  fma_round #(
    .ExpBits(AccExpBits), .ManBits(AccManBits), .TopBits(TopBits), .HasInf(AccHasInf)
  ) round (
    .sign_i(sum_sign), .exponent_i(exponent), .mantissa_i(mantissa),
    .round_bit_i(round_bit), .sticky_i(sticky), .sum_zero_i(sum_zero), .subtract_i(subtract),
    .is_nan_i(is_nan), .is_inf_i(is_inf), .inf_sign_i(inf_sign),
    .y_o
  );
endmodule
