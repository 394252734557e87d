// Models of the cells in cells.lib, in a vendor's style.
`timescale 1ns / 1ps
primitive udp_aoi (y, a, b, c);
  output y;
  input a, b, c;
  table
    1 1 ? : 0;
    ? ? 1 : 0;
    0 ? 0 : 1;
    ? 0 0 : 1;
  endtable
endprimitive

primitive udp_dff (q, d, ck, rn, sn, notifier);
  output q;
  reg q;
  input d, ck, rn, sn, notifier;
  table
    0  r   ? 1 ? : ? : 0;
    1 (01) 1 ? ? : ? : 1;
    1  *   1 ? ? : 1 : 1;
    0  *   ? 1 ? : 0 : 0;
    ?  f   ? ? ? : ? : -;
    *  ?   ? ? ? : ? : -;
    ?  ?   0 ? ? : ? : 0;
    ?  ?   1 0 ? : ? : 1;
    ?  ?   r 1 ? : ? : -;
    ?  ?   1 r ? : ? : -;
    ?  ?   ? ? * : ? : x;
  endtable
endprimitive

primitive udp_latch (q, d, g);
  output reg q;
  input d, g;
  table
    0 1 : ? : 0;
    1 1 : ? : 1;
    ? 0 : ? : -;
  endtable
endprimitive

`celldefine
module INV (Y, A);
  output Y;
  input A;
  not (Y, A);
  specify
    (A => Y) = (0.1, 0.2);
  endspecify
endmodule
module TIE1 (output Y); supply1 high; assign Y = high; endmodule
module NAND3 (output Y, input A, B, C, inout VDD); nand (Y, A, B, C); endmodule
module AOI21 (output Y, input A, B, C); udp_aoi (Y, A, B, C); endmodule
module HA (output S, CO, input A, B); assign S = A ^ B, CO = A & B; endmodule
module DFF (output reg Q, input D, CK); always @(posedge CK) Q <= D; endmodule
module DFFRS (output Q, QN, input D, CK, RN, SN);
  reg notifier;
  wire late_d, late_ck;
  udp_dff (Q, late_d, late_ck, RN, SN, notifier);
  assign QN = SN & ~Q;
  specify
    $setuphold(posedge CK, D, 0.1, 0.1, notifier, , , late_ck, late_d);
  endspecify
endmodule
module LATCH (output Q, input D, G); udp_latch (Q, D, G); endmodule
`endcelldefine
