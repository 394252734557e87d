// Drives the write line that runs down each column: the data while writing, and otherwise 0.
module sram_write_drivers #(
  parameter int Words = 4,  // in each row
  parameter int Bits  = 64
) (
  input  logic [Bits-1:0]            data_i,
  input  logic [Words-1:0]           write_i,
  output logic [Words-1:0][Bits-1:0] write_lines_o
);
  for (genvar word = 0; word < Words; word++) begin : g_word
    assign write_lines_o[word] = data_i & {Bits{write_i[word]}};
  end
endmodule
