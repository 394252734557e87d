// Shifts the addend right, from the top of the window to its place beside the product.
module fma_align #(
  parameter int ExpBits = 8,
  parameter int SigBits = 8,
  parameter int SumBits = 29,
  parameter int TopBits = 9
) (
  input  logic        [ExpBits-1:0] c_exp_i,
  input  logic        [SigBits-1:0] c_sig_i,
  input  logic signed [TopBits:0]   product_top_i,
  input  logic                      product_zero_i,
  output logic        [SumBits-1:0] addend_o,  // bit 0 is sticky: set if anything fell below it
  output logic        [TopBits-1:0] top_exp_o  // biased exponent of the top bit; at least 1
);
  localparam int SignedBits = TopBits + 1;
  localparam int MaxShift   = SumBits - 1;
  localparam int ShiftBits  = $clog2(MaxShift + 1);

  logic signed [SignedBits-1:0] distance;
  logic        [ShiftBits-1:0]  shift;
  logic        [SigBits-1:0]    lost;
  logic                         addend_leads;

  assign distance = product_top_i - SignedBits'(c_exp_i);

  // An addend that would lie above the window anchors it instead. The product then counts for
  // more than it is worth, but still too little to change the rounding.
  assign addend_leads = distance[SignedBits-1] || product_zero_i;
  assign top_exp_o    = addend_leads ? TopBits'(c_exp_i) : product_top_i[TopBits-1:0];

  always_comb begin
    if (addend_leads) shift = '0;
    else if (distance[TopBits-1:0] > TopBits'(MaxShift)) shift = ShiftBits'(MaxShift);
    else shift = distance[ShiftBits-1:0];
  end

  assign {addend_o[SumBits-1:1], lost} = {c_sig_i, MaxShift'(0)} >> shift;
  assign addend_o[0] = |lost;
endmodule
