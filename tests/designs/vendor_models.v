// Models of the cells in vendor.lib. As in real libraries, macros choose among their versions.
primitive udp_flop (q, d, ck);
  output reg q;
  input d, ck;
  table
    0 (01) : ? : 0;
    1 (01) : ? : 1;
    ? (?0) : ? : -;
    *  ?   : ? : -;
  endtable
endprimitive

// A latch whose table lists edges, and has a notifier.
primitive udp_hold (q, d, g, notifier);
  output reg q;
  input d, g, notifier;
  table
    0 (?1) ? : ? : 0;
    1 (?1) ? : ? : 1;
    (?0) 1 ? : ? : 0;
    (?1) 1 ? : ? : 1;
    ? (?0) ? : ? : -;
    *  0   ? : ? : -;
    ?  ?   * : ? : -;
  endtable
endprimitive

primitive udp_hold_clear (q, d, g, r);
  output reg q;
  input d, g, r;
  table
    ? ? 1 : ? : 0;
    0 1 0 : ? : 0;
    1 1 0 : ? : 1;
    ? 0 0 : ? : -;
  endtable
endprimitive

`ifdef USE_POWER_PINS
module FLOP (output Q, input D, CK, inout VPWR, VGND);
  udp_flop flop (Q, D & VPWR & !VGND, CK);
endmodule
`elsif FUNCTIONAL
module FLOP (output Q, input D, CK); udp_flop `UNIT_DELAY flop (Q, D, CK); endmodule
`else
module FLOP (output Q, input D, CK);
  wire D_delayed, CK_delayed;  // Timing checks, which are in another file, would drive these.
  udp_flop flop (Q, D_delayed, CK_delayed);
endmodule
`endif
module HOLD (output Q, input D, G); reg notifier; udp_hold (Q, D, G, notifier); endmodule
module HOLDT (output Q, input D, G); udp_hold_clear (Q, D, G, 1'b0); endmodule
module HOLDNR (output QN, input D, GN, RN);
  wire q, g, r;
  not (g, GN), (r, RN), (QN, q);
  udp_hold_clear (q, D, g, r);
endmodule
module GATE (output GCK, input CK, E, TE);
  wire m, open, either;
  not (open, CK);
  or (either, E, TE);
  udp_hold_clear (m, either, open, 1'b0);
  and (GCK, CK, m);
endmodule
module GATEN (output GCK, input CK, E);
  reg m;
  always @* if (CK) m = E;
  assign GCK = CK | !m;
endmodule
module GATEA (output GCK, input CK, E, TE); GATE gate (GCK, CK, E, TE); endmodule
