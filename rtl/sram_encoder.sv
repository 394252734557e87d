// Adds check bits to a word. Without protection it is wires only.
module sram_encoder #(
  parameter  int Protection = sram_code_pkg::Secded,
  parameter  int DataBits   = 64,
  parameter  int GroupBits  = 8,  // data bits for each parity bit
  localparam int CodeBits   = DataBits + sram_code_pkg::check_bits(Protection, DataBits, GroupBits)
) (
  input  logic [DataBits-1:0] data_i,
  output logic [CodeBits-1:0] code_o  // | check bits | data |
);
  assign code_o[DataBits-1:0] = data_i;

  if (Protection < sram_code_pkg::None || Protection > sram_code_pkg::Secded) begin : g_unknown
    $error("Protection must be 0 (none), 1 (parity) or 2 (SECDED)");
  end else if (Protection != sram_code_pkg::None) begin : g_protected
    sram_check_bits #(.Protection(Protection), .DataBits(DataBits), .GroupBits(GroupBits)) compute (
      .data_i, .check_o(code_o[CodeBits-1:DataBits])
    );
  end
endmodule
