// Selects one row of accumulators; a row that does not exist reads as 0.
module systolic_readout #(
  parameter int Rows    = 4,
  parameter int RowBits = 2,
  parameter int Width   = 128
) (
  input  logic [RowBits-1:0]         row_i,
  input  logic [Rows-1:0][Width-1:0] totals_i,
  output logic [Width-1:0]           y_o
);
  always_comb begin
    y_o = '0;
    for (int row = 0; row < Rows; row++) y_o |= totals_i[row] & {Width{row_i == RowBits'(row)}};
  end
endmodule
