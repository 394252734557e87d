// Right: extraction runs no command and opens no file.
module ip (input [3:0] a, output [3:0] y);
  assign y = ~a;
`ifdef VERILATOR
  integer f;
  initial begin f = $fopen("opened.txt", "w"); $fclose(f); end
  initial $system("touch ran.txt");
`endif
endmodule
