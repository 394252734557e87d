module structural (ck, rn, sn, a, \b[0] , y, q, qn, copies);
  input ck, rn, sn, a, \b[0] ;
  output y, q, qn;
  output [1:0] copies;
  wire high, n1, n2, n3, sum, carry, ck1, ck2;
  TIE1 tie (.Y(high));
  INV i1 (.A(a), .Y(n1));
  INV i2 (.A(n1), .Y(n2));
  NAND3 g (.A(n2), .B(high), .C(\b[0] ), .Y(n3));
  HA h (.A(n3), .B(q), .S(sum), .CO(carry));
  AOI21 o (.A(a), .B(carry), .C(qn), .Y(y));
  INV c1 (.A(ck), .Y(ck1)), c2 (.A(ck1), .Y(ck2));
  DFFRS \state_reg[0] (.CK(ck2), .D(sum), .RN(rn), .SN(sn), .Q(q), .QN(qn));
  DFF first (.CK(ck), .D(a), .Q(copies[0]));
  DFF second (.CK(ck), .D(a), .Q(copies[1]));
endmodule
