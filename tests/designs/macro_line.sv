// Right: `db blocks --by line` puts p's and s's faults on the lines that use the macro.
`include "macro_regs.svh"
module t (input clk, input [7:0] a, b, output logic [15:0] p, output logic [7:0] s);

  `FF(p, a * b)
  `FF(s, a + b)
endmodule
