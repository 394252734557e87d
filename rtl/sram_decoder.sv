// Raises the word line of one row, or of none if the address is past the last row.
module sram_decoder #(
  parameter  int Rows        = 16,
  localparam int AddressBits = Rows > 1 ? $clog2(Rows) : 1
) (
  input  logic [AddressBits-1:0] address_i,
  output logic [Rows-1:0]        word_lines_o
);
  for (genvar row = 0; row < Rows; row++) begin : g_row
    assign word_lines_o[row] = address_i == AddressBits'(row);
  end
endmodule
