// Rounds to nearest even, and packs the result, an overflow, Inf or NaN.
module fma_round #(
  parameter int ExpBits = 8,
  parameter int ManBits = 7,
  parameter int TopBits = 9,
  parameter bit HasInf  = 1'b1
) (
  input  logic                     sign_i,
  input  logic [TopBits-1:0]       exponent_i,
  input  logic [ManBits-1:0]       mantissa_i,
  input  logic                     round_bit_i, sticky_i,
  input  logic                     sum_zero_i, subtract_i,
  input  logic                     is_nan_i, is_inf_i, inf_sign_i,
  output logic [ExpBits+ManBits:0] y_o
);
  localparam int MagBits  = ExpBits + ManBits;
  localparam int WideBits = TopBits + ManBits;

  localparam logic [MagBits-1:0] Inf = {{ExpBits{1'b1}}, ManBits'(0)};
  localparam logic [MagBits-1:0] Nan = HasInf ? Inf | MagBits'(2 ** (ManBits - 1)) : '1;
  localparam logic [MagBits-1:0] FirstNonFinite = HasInf ? Inf : Nan;

  logic [WideBits-1:0] rounded;
  logic                round_up, overflow, sign;

  // A carry out of the mantissa raises the exponent, which is right for subnormals too.
  assign round_up = round_bit_i && (sticky_i || mantissa_i[0]);
  assign rounded  = {exponent_i, mantissa_i} + WideBits'(round_up);
  assign overflow = rounded >= WideBits'(FirstNonFinite);

  // Exact cancellation gives +0; two zeros of one sign keep it.
  assign sign = sign_i && !(sum_zero_i && subtract_i);

  always_comb begin
    if (is_nan_i || (overflow && !HasInf)) y_o = {1'b0, Nan};
    else if (is_inf_i && HasInf) y_o = {inf_sign_i, Inf};
    else if (overflow) y_o = {sign, Inf};
    else y_o = {sign, rounded[MagBits-1:0]};
  end
endmodule
