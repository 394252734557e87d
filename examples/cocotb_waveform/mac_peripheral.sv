// A multiply-accumulate unit behind a register bus.
//
//   0x4000  write  Adds the product of the two signed bytes in wdata_i[15:0] to the sum.
//   0x4004  write  Sets the sum.
//   0x4004  read   Gives the sum on rdata_o, one cycle later.
//
// A random address is almost never one of these, so random inputs leave the unit idle.
module mac_peripheral (
  input  logic        clk_i,
  input  logic        rst_ni,
  input  logic        request_i,
  input  logic        write_i,
  input  logic [15:0] address_i,
  input  logic [23:0] wdata_i,
  output logic [23:0] rdata_o
);
  localparam logic [15:0] Operands = 16'h4000, Sum = 16'h4004;

  logic signed [15:0] product;
  logic signed [23:0] sum_q;

  assign product = $signed(wdata_i[15:8]) * $signed(wdata_i[7:0]);

  always_ff @(posedge clk_i or negedge rst_ni) begin
    if (!rst_ni) begin
      sum_q   <= '0;
      rdata_o <= '0;
    end else if (request_i) begin
      if (write_i && address_i == Operands) sum_q <= sum_q + 24'(product);
      if (write_i && address_i == Sum) sum_q <= wdata_i;
      if (!write_i && address_i == Sum) rdata_o <= sum_q;
    end
  end
endmodule
