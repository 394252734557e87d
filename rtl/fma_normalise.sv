// Shifts the sum left until its leading one is the hidden bit, or the exponent reaches 1.
module fma_normalise #(
  parameter int ManBits = 7,
  parameter int SumBits = 29,
  parameter int TopBits = 9
) (
  input  logic [SumBits-1:0] sum_i,
  input  logic [TopBits-1:0] top_exp_i,
  output logic [TopBits-1:0] exponent_o,  // biased; 0 for zeros and subnormals
  output logic [ManBits-1:0] mantissa_o,
  output logic               round_bit_o,
  output logic               sticky_o,
  output logic               sum_zero_o
);
  localparam int ShiftBits = $clog2(SumBits + 1);
  localparam int Leaves    = 2 ** ShiftBits;
  localparam int RestBits  = SumBits - ManBits - 2;

  // A binary tree: each level merges neighbouring counts, and adds one bit to them.
  function automatic logic [ShiftBits-1:0] leading_zeros(logic [Leaves-1:0] bits);
    logic [Leaves-1:0]                any;
    logic [Leaves-1:0][ShiftBits-1:0] count;
    any   = bits;
    count = '0;
    for (int level = 0; level < ShiftBits; level++) begin
      for (int node = 0; node < Leaves >> (level + 1); node++) begin
        count[node] = any[2*node+1] ? count[2*node+1] : count[2*node] | ShiftBits'(2 ** level);
        any[node]   = any[2*node+1] || any[2*node];
      end
    end
    return count[0];
  endfunction

  logic [ShiftBits-1:0] zeros, shift;
  logic [RestBits-1:0]  rest;
  logic                 subnormal, hidden;

  assign zeros      = leading_zeros({sum_i, (Leaves - SumBits)'(0)});
  assign sum_zero_o = sum_i == '0;
  assign subnormal  = TopBits'(zeros) >= top_exp_i;
  assign shift      = subnormal ? top_exp_i[ShiftBits-1:0] - 1'b1 : zeros;

  assign {hidden, mantissa_o, round_bit_o, rest} = sum_i << shift;
  assign sticky_o   = |rest;
  assign exponent_o = hidden ? top_exp_i - TopBits'(zeros) : '0;
endmodule
