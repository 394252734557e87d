// Shifts the sum left until its leading one is the hidden bit, or the exponent reaches 1.
module tensor_normalise #(
  parameter int ManBits    = 23,
  parameter int SumBits    = 32,
  parameter int LevelBits  = 9,
  parameter int LevelToTop = 0  // added to the level, it gives the sum's top bit's biased exponent
) (
  input  logic [SumBits-1:0]   sum_i,
  input  logic [LevelBits-1:0] max_level_i,
  output logic [LevelBits-1:0] exponent_o,  // biased; 0 for zeros and subnormals
  output logic [ManBits-1:0]   mantissa_o
);
  // The top bit's exponent may be 0, so the hidden bit starts one place above it.
  localparam int WindowBits = SumBits + 1;
  localparam int ShiftBits  = $clog2(WindowBits);

  logic [WindowBits-1:0] window, stop;
  logic [LevelBits-1:0]  top_exp;
  logic [ShiftBits-1:0]  shift;

  assign top_exp = max_level_i + LevelBits'(LevelToTop);

  // The bit whose exponent is 1 is marked in stop, and halts the shift as a leading one does.
  always_comb begin
    window = {1'b0, sum_i};
    stop   = {1'b1, SumBits'(0)} >> top_exp;
    for (int step = ShiftBits - 1; step >= 0; step--) begin
      shift[step] = (window | stop) >> (WindowBits - 2 ** step) == '0;
      if (shift[step]) begin
        window <<= 2 ** step;
        stop   <<= 2 ** step;
      end
    end
  end

  assign exponent_o = window[SumBits] ? top_exp + 1'b1 - LevelBits'(shift) : '0;
  assign mantissa_o = window[SumBits-1-:ManBits];
endmodule
