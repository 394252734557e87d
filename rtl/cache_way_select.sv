// Chooses what an access returns, in two steps with the data checker between them: first the way
// that hit, then that line or the bypass. If a fault makes several ways hit, their lines are ORed.
module cache_way_select #(
  parameter int Ways     = 4,
  parameter int DataBits = 64,
  parameter int CodeBits = 72
) (
  input  logic [Ways-1:0]               way_hits_i,
  input  logic [Ways-1:0][CodeBits-1:0] lines_i,
  output logic [CodeBits-1:0]           line_o,

  input  logic                          read_hit_i,
  input  logic [DataBits-1:0]           checked_i,
  input  logic [DataBits-1:0]           bypass_i,
  output logic [DataBits-1:0]           rdata_o
);
  always_comb begin
    line_o = '0;
    for (int way = 0; way < Ways; way++) line_o |= lines_i[way] & {CodeBits{way_hits_i[way]}};
  end

  assign rdata_o = read_hit_i ? checked_i : bypass_i;
endmodule
