// Splits one number into its fields, and classifies it.
(* part_of_stage *)
module float_fields #(
  parameter int ExpBits = 8,
  parameter int ManBits = 7,
  parameter bit HasInf  = 1'b1  // without Inf, only the all-ones magnitude is NaN
) (
  input  logic [ExpBits+ManBits:0] x_i,  // | sign | exponent | mantissa |
  output logic                     sign_o,
  output logic [ExpBits-1:0]       exp_o,  // biased; 1 for zeros and subnormals
  output logic [ManBits:0]         sig_o,  // | hidden bit | mantissa |
  output logic                     is_inf_o,
  output logic                     is_nan_o
);
  logic [ExpBits-1:0] exponent;
  logic [ManBits-1:0] mantissa;

  assign {sign_o, exponent, mantissa} = x_i;

  assign exp_o    = exponent | ExpBits'(exponent == '0);
  assign sig_o    = {exponent != '0, mantissa};
  assign is_inf_o = HasInf && exponent == '1 && mantissa == '0;
  assign is_nan_o = exponent == '1 && (HasInf ? mantissa != '0 : mantissa == '1);
endmodule
