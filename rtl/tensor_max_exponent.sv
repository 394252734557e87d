// Finds the largest exponent among the terms that are not zero; it is never below level 0.
module tensor_max_exponent #(
  parameter int Products   = 16,
  parameter int ExpBits    = 9,    // of a product
  parameter int MaxExpBits = 9,
  parameter int LevelBits  = 9,
  parameter int ExpToLevel = -121  // added to a product's exponent, it gives the level
) (
  input  logic [Products-1:0][ExpBits-1:0] product_exp_i,  // 0 for a zero
  input  logic [LevelBits-1:0]             c_level_i,
  output logic [LevelBits-1:0]             max_level_o,
  // The same, biased as the products are. It may wrap round, but only if they are all zero.
  output logic [MaxExpBits-1:0]            max_exp_o
);
  localparam int SignedBits = LevelBits + 1;

  // A binary tree, stored as a heap: node n is the larger of nodes 2n and 2n + 1.
  function automatic logic [ExpBits-1:0] largest(logic [Products-1:0][ExpBits-1:0] leaves);
    logic [2*Products-1:1][ExpBits-1:0] node;
    node = '0;
    node[2*Products-1:Products] = leaves;
    for (int n = Products - 1; n >= 1; n--) begin
      node[n] = node[2*n] > node[2*n+1] ? node[2*n] : node[2*n+1];
    end
    return node[1];
  endfunction

  logic        [ExpBits-1:0]    product_exp;
  logic signed [SignedBits-1:0] product_level;
  logic                         product_leads;

  assign product_exp   = largest(product_exp_i);
  assign product_level = SignedBits'(product_exp) + SignedBits'(ExpToLevel);
  assign product_leads = product_exp != '0 && product_level > signed'({1'b0, c_level_i});

  assign max_level_o = product_leads ? product_level[LevelBits-1:0] : c_level_i;
  assign max_exp_o   = MaxExpBits'(max_level_o) - MaxExpBits'(ExpToLevel);
endmodule
