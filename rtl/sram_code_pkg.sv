// The codes that protect a stored word, | check bits | data |.
//
// Both codes are linear, so the all-zero word is a code word, and a matrix defines each: column i
// marks the check bits that data bit i enters.
package sram_code_pkg;
  localparam int None   = 0;
  localparam int Parity = 1;  // one even parity bit for each group of data bits
  localparam int Secded = 2;  // Hsiao's code: corrects one wrong bit and detects two

  function automatic int check_bits(int protection, int data_bits, int group_bits);
    int count;
    if (protection == None) return 0;
    if (protection == Parity) return (data_bits + group_bits - 1) / group_bits;
    // Half of all columns have odd weight, and the check bits take those of weight one.
    count = 3;
    while (2 ** (count - 1) - count < data_bits) count++;
    return count;
  endfunction

  function automatic int rotate(int column, int height);
    return ((column << 1) | (column >> (height - 1))) & (2 ** height - 1);
  endfunction

  // Counts the distinct rotations of a column, or gives 0 unless it is the least of them.
  function automatic int rotations(int column, int height);
    int count, turned;
    count  = 1;
    turned = rotate(column, height);
    while (turned > column) begin
      count++;
      turned = rotate(turned, height);
    end
    return turned == column ? count : 0;
  endfunction

  // The columns are distinct and have odd weight, so no two of them add up to zero or to a third.
  // The lightest come first, each followed by its rotations, which keeps the XOR trees small and
  // nearly equal.
  function automatic int secded_column(int index, int height);
    int left, column;
    left = index;
    for (int weight = 3; weight <= height; weight += 2) begin
      for (int first = 1; first < 2 ** height; first += 2) begin
        if ($countones(first) == weight) begin
          if (left < rotations(first, height)) begin
            column = first;
            for (int turn = 0; turn < left; turn++) column = rotate(column, height);
            return column;
          end
          left -= rotations(first, height);
        end
      end
    end
    return 0;  // not reached when height comes from check_bits
  endfunction
endpackage
