// Runs program.hex on picorv32, with a memory that answers after one cycle, and records a waveform.
module bench;
  localparam logic [31:0] ResultAddress = 32'h1000_0000;

  logic clk = 0, resetn = 0, trap, valid, ready = 0;
  logic [31:0] address, wdata, rdata = 0;
  logic [3:0] wstrb;
  logic [31:0] memory[4096];

  picorv32 cpu (
      .clk, .resetn, .trap,
      .mem_valid(valid), .mem_ready(ready), .mem_addr(address),
      .mem_wdata(wdata), .mem_wstrb(wstrb), .mem_rdata(rdata),
      .pcpi_wr(1'b0), .pcpi_rd(32'b0), .pcpi_wait(1'b0), .pcpi_ready(1'b0), .irq(32'b0)
  );

  always #5 clk = ~clk;

  initial begin
    for (int word = 0; word < 4096; word++) memory[word] = 0;
    $readmemh("program.hex", memory);
    $dumpfile("run.vcd");
    $dumpvars(0, bench);
    #42 resetn = 1;
  end

  always @(posedge clk) begin
    ready <= 0;
    if (resetn && trap) $fatal(1, "the core trapped");
    if (resetn && valid && !ready) begin
      ready <= 1;
      rdata <= memory[address[13:2]];
      if (address == ResultAddress) begin
        if (wdata !== 0) $fatal(1, "%0d of the program's checks failed", wdata);
        $finish;
      end
      for (int lane = 0; lane < 4; lane++)
        if (wstrb[lane]) memory[address[13:2]][8*lane+:8] <= wdata[8*lane+:8];
    end
  end
endmodule
