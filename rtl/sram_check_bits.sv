// Computes the check bits of one word.
(* part_of_stage *)
module sram_check_bits #(
  parameter  int Protection = sram_code_pkg::Secded,  // or Parity
  parameter  int DataBits   = 64,
  parameter  int GroupBits  = 8,
  localparam int CheckBits  = sram_code_pkg::check_bits(Protection, DataBits, GroupBits)
) (
  input  logic [DataBits-1:0]  data_i,
  output logic [CheckBits-1:0] check_o
);
  logic [CheckBits-1:0][DataBits-1:0] terms;

  for (genvar i = 0; i < DataBits; i++) begin : g_column
    localparam logic [CheckBits-1:0] Column = Protection == sram_code_pkg::Secded
        ? CheckBits'(sram_code_pkg::secded_column(i, CheckBits))
        : CheckBits'(1) << (i / GroupBits);

    for (genvar check = 0; check < CheckBits; check++) begin : g_term
      assign terms[check][i] = Column[check] && data_i[i];
    end
  end

  for (genvar check = 0; check < CheckBits; check++) begin : g_check
    assign check_o[check] = ^terms[check];
  end
endmodule
