// Checks words side by side, and strips their check bits. Without protection it is wires only.
// A word that cannot be corrected passes as it was read.
module sram_checker #(
  parameter  int Protection = sram_code_pkg::Secded,
  parameter  int Words      = 1,
  parameter  int DataBits   = 64,
  parameter  int GroupBits  = 8,  // data bits for each parity bit
  localparam int CheckBits  = sram_code_pkg::check_bits(Protection, DataBits, GroupBits)
) (
  input  logic [Words-1:0][CheckBits+DataBits-1:0] code_i,  // | check bits | data |
  output logic [Words-1:0][DataBits-1:0]           data_o,
  output logic                                     corrected_o,  // in any of the words
  output logic                                     error_o
);
  logic [Words-1:0] corrected, error;

  for (genvar word = 0; word < Words; word++) begin : g_word
    if (Protection == sram_code_pkg::None) begin : g_plain
      assign data_o[word]    = code_i[word];
      assign corrected[word] = 1'b0;
      assign error[word]     = 1'b0;
    end else begin : g_protected
      logic [DataBits-1:0]  data;
      logic [CheckBits-1:0] stored, computed;

      assign {stored, data} = code_i[word];

      sram_check_bits #(
        .Protection(Protection), .DataBits(DataBits), .GroupBits(GroupBits)
      ) compute (
        .data_i(data), .check_o(computed)
      );

      if (Protection == sram_code_pkg::Parity) begin : g_parity
        assign data_o[word]    = data;
        assign corrected[word] = 1'b0;
        assign error[word]     = stored != computed;
      end else begin : g_secded
        secded_correct #(.DataBits(DataBits), .CheckBits(CheckBits)) correct (
          .data_i(data), .syndrome_i(stored ^ computed),
          .data_o(data_o[word]), .corrected_o(corrected[word]), .error_o(error[word])
        );
      end
    end
  end

  assign corrected_o = |corrected;
  assign error_o     = |error;
endmodule
