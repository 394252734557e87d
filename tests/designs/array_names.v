// Right: the nets are named arr[0][0] to arr[1][1].
module t (input [1:0] a, b, c, output [1:0] z);
  wire [1:0] arr [0:1];
  assign arr[0] = a & b;
  assign arr[1] = a ^ c;
  assign z = arr[0] | arr[1];
endmodule
