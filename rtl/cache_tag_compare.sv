// Finds the ways of a set that are valid and hold the tag.
module cache_tag_compare #(
  parameter int Ways    = 4,
  parameter int TagBits = 8
) (
  input  logic [Ways-1:0][TagBits:0] entries_i,  // | valid | tag |
  input  logic [TagBits-1:0]         tag_i,
  output logic [Ways-1:0]            way_hits_o
);
  for (genvar way = 0; way < Ways; way++) begin : g_way
    assign way_hits_o[way] = entries_i[way] == {1'b1, tag_i};
  end
endmodule
