// Output-stationary systolic array: element (r, c) accumulates a_i[r] * b_i[c] in FP32, with one
// fused multiply-add, rounded to nearest even, for each valid cycle.
//
// Present one column of A and one row of B in each cycle, without skew. The array delays row r by
// r cycles and column c by c cycles; a, valid and first then move right, and b moves down:
//
//                    b_i[0]    b_i[1]
//                      |         |
//                      |       skew_b
//                      v         v
//   a_i[0] --------> (0,0) --> (0,1)
//                      v         v
//   a_i[1] -skew_a-> (1,0) --> (1,1)
//
// Operands presented in cycle t are in element (r, c)'s accumulator when the outputs are read, just
// before the rising edge, in cycle t + r + c + 2. There is no reset: all state starts at 0.
//
// This module holds wires only, so that every gate belongs to one named stage.
module systolic #(
  parameter  int Rows    = 4,
  parameter  int Cols    = 4,
  parameter  int ExpBits = 8,
  parameter  int ManBits = 7,
  parameter  bit HasInf  = 1'b1,
  localparam int Width   = 1 + ExpBits + ManBits,
  localparam int RowBits = Rows > 1 ? $clog2(Rows) : 1
) (
  input  logic                       clk_i,
  input  logic                       valid_i,  // this cycle's operands count
  input  logic                       first_i,  // with valid_i: add to +0, not to the accumulator
  input  logic [Rows-1:0][Width-1:0] a_i,
  input  logic [Cols-1:0][Width-1:0] b_i,
  input  logic [RowBits-1:0]         row_i,
  output logic [Cols-1:0][31:0]      y_o       // row row_i's accumulators; 0 past the last row
);
  // Entry [r][c] enters element (r, c). Nothing reads what leaves the last column or row.
  /* verilator lint_off UNUSEDSIGNAL */
  logic [Rows-1:0][Cols:0]            valid, first;
  logic [Rows-1:0][Cols:0][Width-1:0] a;
  logic [Rows:0][Cols-1:0][Width-1:0] b;
  /* verilator lint_on UNUSEDSIGNAL */

  logic [Rows-1:0][Cols-1:0][31:0] totals;

  assign valid[0][0] = valid_i;
  assign first[0][0] = first_i;
  assign a[0][0]     = a_i[0];
  assign b[0][0]     = b_i[0];

  for (genvar r = 1; r < Rows; r++) begin : g_left
    systolic_delay #(.Width(Width), .Cycles(r)) skew_a (.clk_i, .x_i(a_i[r]), .x_o(a[r][0]));

    // Every row gets the same control bits, so one line with a tap for each row serves them all.
    systolic_delay #(.Width(2)) skew_control (
      .clk_i, .x_i({valid[r-1][0], first[r-1][0]}), .x_o({valid[r][0], first[r][0]})
    );
  end

  for (genvar c = 1; c < Cols; c++) begin : g_top
    systolic_delay #(.Width(Width), .Cycles(c)) skew_b (.clk_i, .x_i(b_i[c]), .x_o(b[0][c]));
  end

  for (genvar r = 0; r < Rows; r++) begin : g_row
    for (genvar c = 0; c < Cols; c++) begin : g_col
      systolic_element #(.ExpBits(ExpBits), .ManBits(ManBits), .HasInf(HasInf)) pe (
        .clk_i,
        .valid_i(valid[r][c]), .first_i(first[r][c]), .a_i(a[r][c]), .b_i(b[r][c]),
        .valid_o(valid[r][c+1]), .first_o(first[r][c+1]), .a_o(a[r][c+1]), .b_o(b[r+1][c]),
        .total_o(totals[r][c])
      );
    end
  end

  systolic_readout #(.Rows(Rows), .RowBits(RowBits), .Width(32 * Cols)) readout (
    .row_i, .totals_i(totals), .y_o
  );
endmodule
