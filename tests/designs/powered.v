// A netlist as a layout tool writes it, with power pins and with cells that no library defines.
module powered (VGND, VPWR, clk, a, y);
  inout VGND;
  inout VPWR;
  input clk;
  input [3:0] a;
  output [7:0] y;
  wire gated, gated_low, described;
  FLOP first (.VPWR(VPWR), .CK(clk), .D(a[0]), .Q(y[0]), .VGND(VGND), .VNB(VGND));
  FLOP second (.CK(clk), .D(y[0]), .Q(y[1]));
  HOLD high (.G(clk), .D(y[1]), .Q(y[2]));
  HOLDNR low (.GN(clk), .D(a[1]), .RN(a[2]), .QN(y[3]));
  HOLDT table_ (.G(gated), .D(y[0]), .Q(y[4]));
  GATE gate (.CK(clk), .E(a[1]), .TE(a[3]), .GCK(gated));
  GATEN gate_low (.CK(clk), .E(y[1]), .GCK(gated_low));
  GATEA gate_described (.CK(clk), .E(a[2]), .TE(VGND), .GCK(described));
  FLOP behind (.CK(gated), .D(y[1]), .Q(y[5]));
  FLOP behind_low (.CK(gated_low), .D(y[0]), .Q(y[6]));
  FLOP behind_described (.CK(described), .D(y[5]), .Q(y[7]));
  TAP tap_1 (), tap_2 ();
  DECAP decap (.VPWR(VPWR), .VGND(VGND));
endmodule
