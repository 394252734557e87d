// Adds or subtracts the aligned magnitudes, and returns the result as sign and magnitude.
module fma_add #(
  parameter int SigBits   = 8,
  parameter int GuardBits = 2,
  parameter int SumBits   = 29
) (
  input  logic [2*SigBits-1:0] product_i,
  input  logic [SumBits-1:0]   addend_i,
  input  logic                 product_sign_i,
  input  logic                 subtract_i,
  output logic [SumBits-1:0]   sum_o,  // the gap above the product leaves room for the carry
  output logic                 sign_o
);
  localparam int RawBits = SumBits + 1;

  logic [RawBits-1:0] product, raw;
  logic               negative;

  assign product = RawBits'({product_i, GuardBits'(0), 1'b0});

  // When subtracting, raw is product - addend - 1. If that is negative, its complement is
  // addend - product; if not, the missing 1 is added back.
  assign raw      = product + (RawBits'(addend_i) ^ {RawBits{subtract_i}});
  assign negative = raw[RawBits-1];
  assign sum_o    = negative ? ~raw[SumBits-1:0] : raw[SumBits-1:0] + SumBits'(subtract_i);
  assign sign_o   = product_sign_i ^ negative;
endmodule
