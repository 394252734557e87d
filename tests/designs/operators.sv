// Every kind of expression and branch, for comparison with a simulator.
module operators (
  input logic [7:0] a, b,
  input logic signed [7:0] s,
  input logic signed [4:0] t,
  input logic [2:0] n,
  input logic [0:7] up,
  input logic [11:4] offset,
  input logic [3:0] table_i [4],
  input logic [69:0] wide,
  output logic [3:0] table_o [1:0],
  output logic [15:0] product, signed_product, mixed_product, scaled, shifted, cube, power,
  output logic [8:0] sum, difference, negated,
  output logic [7:0] quotient, rest, signed_quotient, signed_rest, by_constant, by_four,
  output logic [7:0] left, right, arithmetic, far, inserted, reversed, chosen, kept, counted,
  output logic [23:0] tests,
  output logic [2:0] first, one_hot,
  output logic [6:0] picked,
  output logic [8:0] carries,
  output logic [69:0] wide_sum,
  output logic [6:0] primitives
);
  function automatic logic [2:0] lowest(logic [7:0] bits);
    for (int i = 0; i < 8; i++) if (bits[i]) return 3'(i);
    return 0;
  endfunction

  assign product = a * b, signed_product = s * t, mixed_product = s * b, scaled = s * -11;
  assign sum = s + t, difference = a - b, negated = -s, wide_sum = wide + {a, 62'(b)};
  assign quotient = a / b[3:0], rest = a % b[3:0], signed_quotient = s / t, signed_rest = s % t;
  assign by_constant = a / 10 + a % 8, by_four = s / 4;
  assign cube = a ** 3, power = 2 ** n;
  assign left = a << n, right = s >> n, arithmetic = s >>> b[3:0], far = a >> t;
  assign shifted = s <<< n, reversed = {<<{a}};
  assign tests = {
    a < b, a <= b, s > t, s >= t, s < b, s < 0, a[1:0] == b[1:0], a[1:0] !== b[1:0], s[2:0] == t,
    &n, |n, ^a, ~^a, ~&n, !n, n && t, n || a[0], a ==? 8'b1??0_????, n inside {1, [4:5]},
    a[0] ~^ b[0], a >= 200, -3 < t, 1'b1, 1'b0
  };
  assign picked = {a[n], up[n], offset[n+4], wide[b[5:0]+:2], up[n[1:0]+:2]};
  assign table_o[0] = table_i[n[1:0]], table_o[1] = table_i[0];
  assign first = lowest(a), counted = $countones(a);
  assign carries = {a & b | (a ^ b) & carries[7:0], n[0]};  // a loop of words, but not of bits

  always_comb begin
    inserted = a;
    inserted[n] = b[0];
    inserted[n[1:0]*2+:2] ^= b[2:1];
    casez (n)
      3'b1?1: chosen = a;
      3'b1??, 3'b001: begin
        chosen = b;
        if (a[0]) chosen[3:0] = ~chosen[7:4];
        else if (a[1]) chosen += 1;
      end
      3'b01?: chosen = 'x;
      3'b000: chosen = 8'h5a;
    endcase
    kept = b;
    unique case (n)
      1: kept = a;
      2, 5: kept = 7;
    endcase
    case (1'b1)
      a[0]: one_hot = 1;
      default: one_hot = 4;
      a[1]: one_hot = 2;
    endcase
  end

  nand #1 (primitives[0], a[0], a[1], a[2]);
  nor (primitives[1], a[0], primitives[0]);
  xnor (primitives[2], a[3], a[4], a[5]);
  not inverters[1:0] (primitives[4:3], b[1:0]);
  buf (primitives[5], primitives[6], up[1]);
endmodule
