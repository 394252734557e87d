// Raises the take line of each word that is to store the value on the write lines.
module sram_word_lines #(
  parameter int Rows     = 16,
  parameter int Words    = 4,    // in each row
  parameter bit HasClear = 1'b0  // without it, clear_i reaches no gate
) (
  input  logic [Rows-1:0]            word_lines_i,
  input  logic [Words-1:0]           write_i,
  input  logic                       clear_i,  // opens every word; idle write lines carry zeros
  output logic [Rows-1:0][Words-1:0] take_o
);
  for (genvar row = 0; row < Rows; row++) begin : g_row
    assign take_o[row] = (write_i & {Words{word_lines_i[row]}}) | {Words{HasClear && clear_i}};
  end
endmodule
