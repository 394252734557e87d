// Packs the result as FP32, with zeros below its ManBits fraction bits; or else Inf or NaN.
// As on NVIDIA's GPUs, NaN has every bit but the sign set, and a zero is never negative.
module tensor_truncate #(
  parameter int ExpBits = 9,
  parameter int ManBits = 23
) (
  input  logic               sign_i,
  input  logic [ExpBits-1:0] exponent_i,
  input  logic [ManBits-1:0] mantissa_i,
  input  logic               is_nan_i, is_inf_i, inf_sign_i,
  output logic [31:0]        y_o
);
  localparam logic [30:0] Inf = 31'h7f80_0000;
  localparam logic [30:0] Nan = 31'h7fff_ffff;

  logic is_negative;

  // A negative sum that is too small for a subnormal has been cut to zero, and loses its sign.
  assign is_negative = sign_i && {exponent_i[7:0], mantissa_i} != '0;

  always_comb begin
    if (is_nan_i) y_o = {1'b0, Nan};
    else if (is_inf_i) y_o = {inf_sign_i, Inf};
    else if (exponent_i >= ExpBits'(255)) y_o = {sign_i, Inf};
    else y_o = {is_negative, exponent_i[7:0], 23'(mantissa_i) << (23 - ManBits)};
  end
endmodule
