// Decides which ways an access writes, and which of the checkers' findings it reports.
module cache_control #(
  parameter  int Ways       = 4,
  parameter  int Protection = sram_code_pkg::Secded,
  localparam int WayBits    = Ways > 1 ? $clog2(Ways) : 1
) (
  input  logic               flush_i,
  input  logic               write_i,
  input  logic [WayBits-1:0] victim_i,
  input  logic [Ways-1:0]    way_hits_i,
  input  logic               tag_corrected_i, data_corrected_i,
  input  logic               tag_error_i, data_error_i,
  output logic               hit_o,
  output logic               read_hit_o,
  output logic               valid_o,  // the valid bit of the entry to be written
  output logic [Ways-1:0]    tag_writes_o,
  output logic [Ways-1:0]    data_writes_o,
  output logic               corrected_o,
  output logic               error_o
);
  assign hit_o      = |way_hits_i;
  assign read_hit_o = hit_o && !write_i;
  assign valid_o    = !flush_i;

  for (genvar way = 0; way < Ways; way++) begin : g_way
    assign tag_writes_o[way]  = !flush_i && !hit_o && victim_i == WayBits'(way);
    assign data_writes_o[way] = tag_writes_o[way] || (!flush_i && write_i && way_hits_i[way]);
  end

  // A flag that the code cannot raise is cut off here, so that it costs no gates.
  assign corrected_o = Protection == sram_code_pkg::Secded
      && (tag_corrected_i || (read_hit_o && data_corrected_i));
  assign error_o = Protection != sram_code_pkg::None
      && (tag_error_i || (read_hit_o && data_error_i));
endmodule
