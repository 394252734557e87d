// Many ways of gating a clock and of writing a latch, side by side.
module gate_high (input clk_i, en_i, test_i, output clk_o);
  logic open_q;
  always_latch if (!clk_i) open_q = en_i | test_i;
  assign clk_o = clk_i & open_q;
endmodule

module gate_low (input clk_i, en_i, output clk_o);
  reg closed_q;
  always @(clk_i or en_i) if (clk_i) closed_q <= ~en_i;
  assign clk_o = clk_i | closed_q;
endmodule

module clocking_forms (
  input clk, rst_n, en, inner_en, test, write,
  input [1:0] waddr, raddr,
  input [3:0] d,
  output logic [3:0] nested, started, falling, cleared, caught, chosen, guarded,
  output [3:0] from_latches, from_array, from_words, from_unknown
);
  wire outer_clk, inner_clk, low_clk;
  gate_high u_outer (clk, en, test, outer_clk);
  gate_high u_inner (outer_clk, inner_en, test, inner_clk);
  gate_low u_low (clk, en, low_clk);

  always_ff @(posedge (inner_clk) or negedge (rst_n))
    if (!rst_n) nested <= 4'd9; else nested <= nested + d;
  initial started = 4'd5;
  always @(posedge low_clk) started <= started + d + 4'd1;
  always_ff @(negedge clk or negedge rst_n)
    if (!rst_n) falling <= 0; else falling <= falling ^ nested ^ d;

  // A latch with a reset, which a flip-flop reads at the edge that opens it.
  always_latch if (!rst_n) cleared = 0; else if (outer_clk) cleared = nested;
  always_ff @(posedge clk) caught <= cleared;
  always @* if (!clk) case (raddr) 0: chosen = d; 1: chosen = ~d; 2: ; 3: chosen[0] = en; endcase

  // A clock gate whose latch has a reset.
  logic allowed;
  always_latch if (!rst_n) allowed = 0; else if (!clk) allowed = write;
  wire allowed_clk = clk & allowed;
  always_ff @(posedge allowed_clk) guarded <= d;

  // Register files: latches with a gate each, an array of latches, and flip-flops with a gate each.
  logic [3:0] d_q, latches [4], array [4], words [4], three [3];
  always_ff @(posedge clk) d_q <= d;
  for (genvar row = 0; row < 4; row++) begin : g_row
    wire row_clk;
    gate_high u_gate (outer_clk, write && waddr == row, 1'b0, row_clk);
    always_latch if (row_clk) latches[row] = d_q;
    always_ff @(posedge row_clk) words[row] <= d;
  end
  always_latch if (!clk && write) array[waddr] = d;
  always_ff @(posedge inner_clk) three <= '{d, ~d, d_q};
  assign from_latches = latches[raddr], from_array = array[raddr], from_words = words[raddr];
  assign from_unknown = three[raddr];
endmodule
