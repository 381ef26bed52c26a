// Defines MULTIPLY, a tiled product that sums in the type SUM. gemm.c includes it once per type.
//
// Both factors are first converted into zero-padded panels, which the inner loop reads in order.
static void MULTIPLY(const Gemm *gemm, int64_t batch) {
  enum { TILE_ROWS = TILE_BYTES / sizeof(SUM) };
  typedef SUM Column __attribute__((vector_size(TILE_BYTES), aligned(sizeof(SUM))));
  const int64_t m = gemm->m, n = gemm->n, k = gemm->k;

  SUM *b_panels = new_record((round_up(n, TILE_COLUMNS) * k + 1) * sizeof(SUM));
  for (int64_t column = 0; column < n; column++) {
    SUM *panel = b_panels + column / TILE_COLUMNS * TILE_COLUMNS * k + column % TILE_COLUMNS;
    for (int64_t i = 0; i < k; i++) panel[i * TILE_COLUMNS] = element(&gemm->b, batch, i, column);
  }

  SUM *a_panel = new_record((k + 1) * sizeof(Column));
  for (int64_t top = 0; top < m; top += TILE_ROWS) {
    int64_t rows = m - top < TILE_ROWS ? m - top : TILE_ROWS;
    for (int64_t i = 0; i < k; i++)
      for (int64_t row = 0; row < rows; row++)
        a_panel[i * TILE_ROWS + row] = element(&gemm->a, batch, top + row, i);

    for (int64_t left = 0; left < n; left += TILE_COLUMNS) {
      const SUM *b_panel = b_panels + left * k;
      Column sums[TILE_COLUMNS] = {0};
      for (int64_t i = 0; i < k; i++) {
#pragma unroll
        for (int column = 0; column < TILE_COLUMNS; column++)
          sums[column] += ((Column *)a_panel)[i] * b_panel[i * TILE_COLUMNS + column];
      }

      // Indexing `sums` by a variable would keep it out of the registers.
      SUM tile[TILE_COLUMNS][TILE_ROWS];
      memcpy(tile, sums, sizeof tile);
      for (int column = 0; column < TILE_COLUMNS && left + column < n; column++)
        for (int64_t row = 0; row < rows; row++)
          finish(gemm, batch, top + row, left + column, tile[column][row]);
    }
  }
  free(a_panel);
  free(b_panels);
}

#undef SUM
#undef MULTIPLY
