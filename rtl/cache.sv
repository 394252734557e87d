// The arrays of a set-associative cache: write-through, allocate on a miss, one access a cycle.
//
// A read hit returns the line. A miss or a write returns wdata_i, which on a read is what the next
// level holds. A write hit updates the data of the way that hit, and any miss fills way victim_i.
// A flush takes the place of that write, and zeroes every tag entry with its check bits; the data
// stays. Outputs follow from the inputs and the state before the clock edge.
//
// A row of each array is one set, with its ways side by side:
//
//   tag entry: | check bits | valid | tag |   one parity bit, or SECDED
//   line:      | check bits | data |          one parity bit for each byte, or SECDED
//
// The flags cover every tag entry of the set on every access, and the line on a read hit. They
// only report: an entry with an error is still compared, and a correction is not written back.
//
// This module holds wires only, so that every gate belongs to one named stage.
module cache #(
  parameter  int Ways       = 4,
  parameter  int Sets       = 16,
  parameter  int DataBits   = 64,
  parameter  int TagBits    = 8,
  parameter  int Protection = 0,  // 0: none, 1: parity, 2: SECDED
  localparam int WayBits    = Ways > 1 ? $clog2(Ways) : 1,
  localparam int SetBits    = Sets > 1 ? $clog2(Sets) : 1
) (
  input  logic                clk_i,
  input  logic                flush_i,
  input  logic                write_i,
  input  logic [SetBits-1:0]  set_i,
  input  logic [TagBits-1:0]  tag_i,
  input  logic [WayBits-1:0]  victim_i,
  input  logic [DataBits-1:0] wdata_i,
  output logic [DataBits-1:0] rdata_o,
  output logic                hit_o,
  output logic                corrected_o,  // a single error was corrected
  output logic                error_o       // a parity error, or one that SECDED cannot correct
);
  localparam int ByteBits  = 8;
  localparam int EntryBits = 1 + TagBits;
  localparam int TagCodeBits =
      EntryBits + sram_code_pkg::check_bits(Protection, EntryBits, EntryBits);
  localparam int DataCodeBits =
      DataBits + sram_code_pkg::check_bits(Protection, DataBits, ByteBits);

  logic [Ways-1:0] way_hits, tag_writes, data_writes;
  logic            valid, read_hit, tag_corrected, tag_error, data_corrected, data_error;

  // The tag array.
  logic [Sets-1:0]                            tag_rows;
  logic [Sets-1:0][Ways-1:0]                  tag_take, tag_hold;
  logic [TagCodeBits-1:0]                     new_entry;
  logic [Ways-1:0][TagCodeBits-1:0]           tag_write_lines, raw_entries;
  logic [Sets-1:0][Ways-1:0][TagCodeBits-1:0] stored_entries;
  logic [Ways-1:0][EntryBits-1:0]             entries;

  sram_decoder #(.Rows(Sets)) tag_decoder (.address_i(set_i), .word_lines_o(tag_rows));

  sram_word_lines #(.Rows(Sets), .Words(Ways), .HasClear(1'b1)) tag_word_lines (
    .word_lines_i(tag_rows), .write_i(tag_writes), .clear_i(flush_i), .take_o(tag_take)
  );

  sram_hold_lines #(.Lines(Sets * Ways)) tag_hold_lines (.take_i(tag_take), .hold_o(tag_hold));

  sram_encoder #(.Protection(Protection), .DataBits(EntryBits), .GroupBits(EntryBits)) tag_encoder (
    .data_i({valid, tag_i}), .code_o(new_entry)
  );

  sram_write_drivers #(.Words(Ways), .Bits(TagCodeBits)) tag_write_drivers (
    .data_i(new_entry), .write_i(tag_writes), .write_lines_o(tag_write_lines)
  );

  sram_cells #(.Rows(Sets), .Words(Ways), .Bits(TagCodeBits)) tag_cells (
    .clk_i, .take_i(tag_take), .hold_i(tag_hold), .write_lines_i(tag_write_lines),
    .cells_o(stored_entries)
  );

  sram_bit_lines #(.Rows(Sets), .Columns(Ways * TagCodeBits)) tag_bit_lines (
    .word_lines_i(tag_rows), .cells_i(stored_entries), .bit_lines_o(raw_entries)
  );

  sram_checker #(
    .Protection(Protection), .Words(Ways), .DataBits(EntryBits), .GroupBits(EntryBits)
  ) tag_checker (
    .code_i(raw_entries), .data_o(entries), .corrected_o(tag_corrected), .error_o(tag_error)
  );

  cache_tag_compare #(.Ways(Ways), .TagBits(TagBits)) tag_compare (
    .entries_i(entries), .tag_i, .way_hits_o(way_hits)
  );

  cache_control #(.Ways(Ways), .Protection(Protection)) control (
    .flush_i, .write_i, .victim_i, .way_hits_i(way_hits),
    .tag_corrected_i(tag_corrected), .data_corrected_i(data_corrected),
    .tag_error_i(tag_error), .data_error_i(data_error),
    .hit_o, .read_hit_o(read_hit), .valid_o(valid),
    .tag_writes_o(tag_writes), .data_writes_o(data_writes), .corrected_o, .error_o
  );

  // The data array.
  logic [Sets-1:0]                             data_rows;
  logic [Sets-1:0][Ways-1:0]                   data_take, data_hold;
  logic [DataCodeBits-1:0]                     new_line, raw_line;
  logic [Ways-1:0][DataCodeBits-1:0]           data_write_lines, raw_lines;
  logic [Sets-1:0][Ways-1:0][DataCodeBits-1:0] stored_lines;
  logic [DataBits-1:0]                         line;

  sram_decoder #(.Rows(Sets)) data_decoder (.address_i(set_i), .word_lines_o(data_rows));

  sram_word_lines #(.Rows(Sets), .Words(Ways), .HasClear(1'b0)) data_word_lines (
    .word_lines_i(data_rows), .write_i(data_writes), .clear_i(1'b0), .take_o(data_take)
  );

  sram_hold_lines #(.Lines(Sets * Ways)) data_hold_lines (.take_i(data_take), .hold_o(data_hold));

  sram_encoder #(.Protection(Protection), .DataBits(DataBits), .GroupBits(ByteBits)) data_encoder (
    .data_i(wdata_i), .code_o(new_line)
  );

  sram_write_drivers #(.Words(Ways), .Bits(DataCodeBits)) data_write_drivers (
    .data_i(new_line), .write_i(data_writes), .write_lines_o(data_write_lines)
  );

  sram_cells #(.Rows(Sets), .Words(Ways), .Bits(DataCodeBits)) data_cells (
    .clk_i, .take_i(data_take), .hold_i(data_hold), .write_lines_i(data_write_lines),
    .cells_o(stored_lines)
  );

  sram_bit_lines #(.Rows(Sets), .Columns(Ways * DataCodeBits)) data_bit_lines (
    .word_lines_i(data_rows), .cells_i(stored_lines), .bit_lines_o(raw_lines)
  );

  cache_way_select #(.Ways(Ways), .DataBits(DataBits), .CodeBits(DataCodeBits)) way_select (
    .way_hits_i(way_hits), .lines_i(raw_lines), .line_o(raw_line),
    .read_hit_i(read_hit), .checked_i(line), .bypass_i(wdata_i), .rdata_o
  );

  sram_checker #(.Protection(Protection), .DataBits(DataBits), .GroupBits(ByteBits)) data_checker (
    .code_i(raw_line), .data_o(line), .corrected_o(data_corrected), .error_o(data_error)
  );
endmodule
