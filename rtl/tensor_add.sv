// Adds the aligned terms exactly, and returns the result as sign and magnitude.
module tensor_add #(
  parameter int Products = 16,
  parameter int FracBits = 25,
  parameter int SumBits  = 32
) (
  input  logic [Products-1:0][FracBits+1:0] product_i,
  input  logic [Products-1:0]               product_sign_i,
  input  logic [FracBits:0]                 c_i,
  input  logic                              c_sign_i,
  output logic [SumBits-1:0]                sum_o,
  output logic                              sign_o  // clear if the sum is zero
);
  localparam int TermBits = FracBits + 2;
  localparam int RawBits  = SumBits + 1;

  // Each term is raised by 2 ** TermBits, which makes it positive and so saves extending its sign.
  localparam logic [RawBits-1:0] Excess = RawBits'(Products + 1) << TermBits;

  logic [Products:0][TermBits-1:0] term;
  logic [Products:0]               sign;
  logic [RawBits-1:0]              raw;

  assign term = {1'b0, c_i, product_i};
  assign sign = {c_sign_i, product_sign_i};

  always_comb begin
    raw = -Excess;
    for (int k = 0; k <= Products; k++) begin
      raw += RawBits'({!sign[k], term[k] ^ {TermBits{sign[k]}}}) + RawBits'(sign[k]);
    end
  end

  assign sign_o = raw[RawBits-1];
  assign sum_o  = (raw[SumBits-1:0] ^ {SumBits{sign_o}}) + SumBits'(sign_o);
endmodule
