// Shifts one term's magnitude right to the largest exponent, and drops what falls off the end.
module tensor_align #(
  parameter int ExpBits    = 9,
  parameter int MaxExpBits = 9,
  parameter int SigBits    = 16,
  parameter int TermBits   = 27  // at least SigBits
) (
  input  logic [SigBits-1:0]    sig_i,
  input  logic [ExpBits-1:0]    exp_i,
  input  logic [MaxExpBits-1:0] max_exp_i,
  output logic [TermBits-1:0]   term_o
);
  localparam int ShiftBits = $clog2(TermBits);

  logic [MaxExpBits-1:0] distance;
  logic [SigBits-1:0]    kept;

  assign distance = max_exp_i - MaxExpBits'(exp_i);
  assign kept     = distance[MaxExpBits-1:ShiftBits] == '0 ? sig_i : '0;
  assign term_o   = TermBits'(kept) << (TermBits - SigBits) >> distance[ShiftBits-1:0];
endmodule
