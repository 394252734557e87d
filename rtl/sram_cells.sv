// The storage: a flip-flop and its hold logic for each bit. No gate serves more than one cell, so
// a fault here changes one stored bit and no other. There is no reset: simulation starts from 0.
module sram_cells #(
  parameter int Rows  = 16,
  parameter int Words = 4,  // in each row
  parameter int Bits  = 64
) (
  input  logic                                 clk_i,
  input  logic [Rows-1:0][Words-1:0]           take_i,
  input  logic [Rows-1:0][Words-1:0]           hold_i,
  input  logic [Words-1:0][Bits-1:0]           write_lines_i,
  output logic [Rows-1:0][Words-1:0][Bits-1:0] cells_o
);
  for (genvar row = 0; row < Rows; row++) begin : g_row
    for (genvar word = 0; word < Words; word++) begin : g_word
      logic [Bits-1:0] bits_d, bits_q;

      assign bits_d = (write_lines_i[word] & {Bits{take_i[row][word]}})
          | (bits_q & {Bits{hold_i[row][word]}});

      always_ff @(posedge clk_i) bits_q <= bits_d;

      assign cells_o[row][word] = bits_q;
    end
  end
endmodule
