// A register file with one write port and one read port.
//
// The read is combinational, so a register that is being written still gives its old value.
// Register 0 is like any other.
//
// This module holds wires only, so that every gate belongs to one named stage.
module regfile #(
  parameter  int Registers   = 32,
  parameter  int DataBits    = 32,
  localparam int AddressBits = Registers > 1 ? $clog2(Registers) : 1
) (
  input  logic                   clk_i,
  input  logic                   write_i,
  input  logic [AddressBits-1:0] waddr_i,
  input  logic [DataBits-1:0]    wdata_i,
  input  logic [AddressBits-1:0] raddr_i,
  output logic [DataBits-1:0]    rdata_o
);
  logic [Registers-1:0]               write_rows, read_rows, take, hold;
  logic [DataBits-1:0]                write_lines;
  logic [Registers-1:0][DataBits-1:0] stored;

  sram_decoder #(.Rows(Registers)) write_decoder (.address_i(waddr_i), .word_lines_o(write_rows));

  sram_word_lines #(.Rows(Registers), .Words(1), .HasClear(1'b0)) word_lines (
    .word_lines_i(write_rows), .write_i, .clear_i(1'b0), .take_o(take)
  );

  sram_hold_lines #(.Lines(Registers)) hold_lines (.take_i(take), .hold_o(hold));

  sram_write_drivers #(.Words(1), .Bits(DataBits)) write_drivers (
    .data_i(wdata_i), .write_i, .write_lines_o(write_lines)
  );

  sram_cells #(.Rows(Registers), .Words(1), .Bits(DataBits)) cells (
    .clk_i, .take_i(take), .hold_i(hold), .write_lines_i(write_lines), .cells_o(stored)
  );

  sram_decoder #(.Rows(Registers)) read_decoder (.address_i(raddr_i), .word_lines_o(read_rows));

  sram_bit_lines #(.Rows(Registers), .Columns(DataBits)) bit_lines (
    .word_lines_i(read_rows), .cells_i(stored), .bit_lines_o(rdata_o)
  );
endmodule
