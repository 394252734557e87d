// Flips the bit whose column equals the syndrome.
(* part_of_stage *)
module secded_correct #(
  parameter int DataBits  = 64,
  parameter int CheckBits = 8
) (
  input  logic [DataBits-1:0]  data_i,
  input  logic [CheckBits-1:0] syndrome_i,
  output logic [DataBits-1:0]  data_o,
  output logic                 corrected_o,  // a wrong check bit counts too
  output logic                 error_o       // no single wrong bit explains the syndrome
);
  logic [DataBits-1:0]  wrong_data;
  logic [CheckBits-1:0] wrong_check;

  for (genvar i = 0; i < DataBits; i++) begin : g_data
    localparam int Column = sram_code_pkg::secded_column(i, CheckBits);
    assign wrong_data[i] = syndrome_i == CheckBits'(Column);
  end

  for (genvar i = 0; i < CheckBits; i++) begin : g_check
    assign wrong_check[i] = syndrome_i == CheckBits'(2 ** i);
  end

  assign data_o      = data_i ^ wrong_data;
  assign corrected_o = |{wrong_check, wrong_data};
  assign error_o     = syndrome_i != '0 && !corrected_o;
endmodule
