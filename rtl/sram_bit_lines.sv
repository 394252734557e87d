// Reads each column as the OR of the cells whose word line is high. With none high it reads 0.
module sram_bit_lines #(
  parameter int Rows    = 16,
  parameter int Columns = 256
) (
  input  logic [Rows-1:0]              word_lines_i,
  input  logic [Rows-1:0][Columns-1:0] cells_i,
  output logic [Columns-1:0]           bit_lines_o
);
  always_comb begin
    bit_lines_o = '0;
    for (int row = 0; row < Rows; row++) bit_lines_o |= cells_i[row] & {Columns{word_lines_i[row]}};
  end
endmodule
