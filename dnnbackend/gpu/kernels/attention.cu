// Attention, without ever storing the scores. The forward pass keeps a running softmax. The
// backward pass finds the weights from the reserve twice, so that each sum stays in one block.
// Macros: those of attention_tiles.cu, and one of FORWARD_PASS, QUERIES_PASS and KEYS_PASS.
// KEY_WIDTH and VALUE_WIDTH are the features, rounded up. RESIDENT blocks share a multiprocessor.

enum Operand { Q, K, V, Y, MASK, LOG_SUM, DY, DQ, DK, DV, OPERAND_COUNT };

struct Arguments {
  int64 heads, key_heads;  // the key heads of the batch, and of one sample
  Radix shared_heads;
  int64 queries, keys, features, value_features;  // the queries of all heads that share a key head
  int64 causal, mask_bytes;  // the size of the mask's elements tells their type; 0 is no mask
  int64 splits, split_keys;  // blocks that share the keys of a query, and how many each has
  double scale;
  Strides strides[OPERAND_COUNT];
  void* data[OPERAND_COUNT];
  Real* scratch;

  DEVICE Matrix matrix(Operand operand, Index head) const {
    const Strides& steps = strides[operand];
    const Index start = head / Index(key_heads) * Index(steps.sample) +
                        head % Index(key_heads) * Index(steps.key_head);
    const bool by_key = operand == K || operand == V || operand == DK || operand == DV;
    const bool like_keys = operand == Q || operand == K || operand == DQ || operand == DK;
    return {data[operand], start, Index(by_key ? keys : queries),
            Index(like_keys ? features : value_features), steps, by_key ? nullptr : &shared_heads};
  }

  // The number of keys that the queries before `end` can see.
  DEVICE Index keys_seen(Index end) const {
    return causal ? min(Index(keys), (end - 1) / Index(shared_heads.value) + 1) : Index(keys);
  }

  // A split's sums for one query, and then its largest score and its softmax's divisor.
  DEVICE Real* partial(Index head, Index query, Index split) const {
    return scratch + ((head * queries + query) * splits + split) * (VALUE_WIDTH + 2);
  }
  // In the backward pass, dy . y.
  DEVICE Real& mean(Index head, Index query) const { return scratch[head * queries + query]; }
};

// Where a block's tile of scores lies, in its head.
template <bool ROWS_ARE_KEYS> struct Place {
  const Arguments& a;
  Index head, row, column;

  DEVICE Index query(int r, int c) const {
    return ROWS_ARE_KEYS ? column + my_column(c) : row + my_row(r);
  }
  DEVICE Index key(int r, int c) const {
    return ROWS_ARE_KEYS ? row + my_row(r) : column + my_column(c);
  }
  DEVICE bool is_hidden(Index query, Index key) const {
    const bool is_future = a.causal && key * Index(a.shared_heads.value) > query;
    return query >= Index(a.queries) || key >= Index(a.keys) || is_future;
  }

  template <class Element> DEVICE void apply_mask(Patch& s) const {
    const Matrix mask = a.matrix(MASK, head);
    const Index last_query = a.queries - 1, last_key = a.keys - 1;
    EACH(r, DEPTH) EACH(c, COLUMNS) {
      const Real x = mask.at<Element>(min(query(r, c), last_query), min(key(r, c), last_key))[0];
      s[r][c] = sizeof(Element) > 1 ? s[r][c] + x : x ? s[r][c] : -infinity();
    }
  }

  // Turns products into scores, with -inf for all that is hidden or beyond the matrices.
  DEVICE void to_scores(Patch& s) const {
    EACH(r, DEPTH) EACH(c, COLUMNS) s[r][c] *= Real(a.scale);
    if (a.mask_bytes == 1) apply_mask<uint8>(s);
    else if (a.mask_bytes == sizeof(Real)) apply_mask<Real>(s);
    else if (sizeof(T) < sizeof(Real) && a.mask_bytes) apply_mask<T>(s);
    // Most tiles hide nothing, which two of their corners show.
    const Index last_row = row + ROWS - 1, last_column = column + SIDE - 1;
    const Index last_key = ROWS_ARE_KEYS ? last_row : last_column;
    if (is_hidden(ROWS_ARE_KEYS ? column : row, last_key) ||
        is_hidden(ROWS_ARE_KEYS ? last_column : last_row, last_key))
      EACH(r, DEPTH) EACH(c, COLUMNS) if (is_hidden(query(r, c), key(r, c))) s[r][c] = -infinity();
  }
};

// What to subtract from the scores. A query with no key must not get -inf minus -inf.
DEVICE Real shift_for(Real largest) { return largest == -infinity() ? 0 : largest; }

// Calls `work(head, rows, split)` for each of this block's tasks. Under a causal mask the last
// queries and the first keys have the most work, so they start first.
template <bool ROWS_ARE_KEYS, class Work> DEVICE void each_task(const Arguments& a, Work work) {
  const Index count = ROWS_ARE_KEYS ? a.keys : a.queries, splits = a.splits;
  const Index tiles = (count + ROWS - 1) / ROWS;
  for (Index task = blockIdx.x; task < a.heads * tiles * splits; task += gridDim.x) {
    const Index tile = task % tiles, first = (ROWS_ARE_KEYS ? tile : tiles - 1 - tile) * ROWS;
    work(task / tiles / splits, Rows{first, first + my_row(0) < count}, task / tiles % splits);
    __syncthreads();
  }
}

#ifdef __CUDA_ARCH__
#define BOUNDS __launch_bounds__(THREADS, RESIDENT)
#else
#define BOUNDS __launch_bounds__(THREADS)
#endif

#ifdef FORWARD_PASS

DEVICE Real share_of(Real divisor) { return divisor == 0 ? 0 : 1 / divisor; }

DEVICE void keep_log_sum(const Arguments& a, Index head, Index query, Real largest, Real divisor) {
  if (a.data[LOG_SUM]) a.matrix(LOG_SUM, head).at<Real>(query).set(0, largest + log(divisor));
}

KERNEL BOUNDS attention_forward(const Arguments a) {
  each_task<false>(a, [&](Index head, Rows rows, Index split) {
    Sums<VALUE_WIDTH> y = {};
    Real largest[DEPTH], divisor[DEPTH] = {};
    EACH(r, DEPTH) largest[r] = -infinity();
    const Index begin = split * Index(a.split_keys);
    const Index end = min(begin + Index(a.split_keys), a.keys_seen(rows.first + ROWS));
    for (Index key = begin; key < end; key += SIDE) {
      Patch p;
      rows.dot(p, a.matrix(Q, head), a.matrix(K, head), key);
      Place<false>{a, head, rows.first, key}.to_scores(p);
      Real top[DEPTH];  // it passes over a NaN, which spoils the sums anyway
      EACH(r, DEPTH) {
        top[r] = largest[r];
        EACH(c, COLUMNS) top[r] = fmax(top[r], p[r][c]);
      }
      over_rows(top, [](Real one, Real other) { return fmax(one, other); });
      EACH(r, DEPTH) {
        const Real shift = shift_for(top[r]), decay = special::exponential(largest[r] - shift);
        largest[r] = top[r];
        divisor[r] *= decay;
        EACH(f, VALUE_WIDTH / ACROSS) y[r][f] *= decay;
        EACH(c, COLUMNS) divisor[r] += p[r][c] = special::exponential(p[r][c] - shift);
      }
      rows.add(y, p, a.matrix(V, head), key);
    }
    sum_over_rows(divisor);
    EACH(r, DEPTH) {
      const Index query = rows.first + my_row(r);
      if (query >= a.queries) break;
      if (a.splits > 1) {
        Real* const partial = a.partial(head, query, split);
        EACH(f, VALUE_WIDTH / ACROSS) partial[my_feature(f)] = y[r][f];
        if (my_column(0) > 0) continue;
        partial[VALUE_WIDTH] = largest[r];
        partial[VALUE_WIDTH + 1] = divisor[r];
      } else {
        a.matrix(Y, head).write(query, y[r], share_of(divisor[r]));
        if (my_column(0) == 0) keep_log_sum(a, head, query, largest[r], divisor[r]);
      }
    }
  });
}

// Joins the splits' results. A thread has one element of y.
KERNEL attention_merge(const Arguments a) {
  const Index queries = a.queries, features = a.value_features;
  for (Index item = first_item(); item < a.heads * queries * features; item += item_step()) {
    const Index feature = item % features, query = item / features % queries;
    const Index head = item / features / queries;
    Real largest = -infinity(), divisor = 0, y = 0;
#pragma unroll 8
    for (Index split = 0; split < a.splits; ++split)
      largest = fmax(largest, a.partial(head, query, split)[VALUE_WIDTH]);
#pragma unroll 8
    for (Index split = 0; split < a.splits; ++split) {
      const Real* partial = a.partial(head, query, split);
      const Real decay = special::exponential(partial[VALUE_WIDTH] - shift_for(largest));
      divisor += decay * partial[VALUE_WIDTH + 1];
      y += decay * partial[feature];
    }
    a.matrix(Y, head).at(query, feature).set(0, y * share_of(divisor));
    if (feature == 0) keep_log_sum(a, head, query, largest, divisor);
  }
}

#else

DEVICE Real log_sum_of(const Arguments& a, Index head, Index query) {
  return shift_for(a.matrix(LOG_SUM, head).at<Real>(min(query, Index(a.queries) - 1))[0]);
}

// Another runner's reserve may be rounded differently. Beside a huge mask, that must not overflow.
DEVICE Real weight(Real score, Real log_sum) {
  return special::exponential(smaller(score - log_sum, 0));
}

#ifdef QUERIES_PASS

// Gives dq, and leaves the means for `attention_keys`.
KERNEL BOUNDS attention_queries(const Arguments a) {
  each_task<false>(a, [&](Index head, Rows rows, Index) {
    const Matrix k = a.matrix(K, head), dy = a.matrix(DY, head);
    Real log_sum[DEPTH], mean[DEPTH] = {};
    EACH(r, DEPTH) {
      const Index query = rows.first + my_row(r);
      log_sum[r] = log_sum_of(a, head, query);
      for (Index feature = my_feature(0); feature < dy.features; feature += 4 * ACROSS) {
        const auto gradient = dy.read(query, feature), y = a.matrix(Y, head).read(query, feature);
        EACH(i, 4) mean[r] += gradient[i] * y[i];
      }
    }
    sum_over_rows(mean);
    Sums<KEY_WIDTH> dq = {};
    for (Index key = 0, end = a.keys_seen(rows.first + ROWS); key < end; key += SIDE) {
      Patch s, ds;
      rows.dot(s, a.matrix(Q, head), k, key);
      Place<false>{a, head, rows.first, key}.to_scores(s);
      rows.dot(ds, dy, a.matrix(V, head), key);
      EACH(r, DEPTH) EACH(c, COLUMNS) ds[r][c] = weight(s[r][c], log_sum[r]) * (ds[r][c] - mean[r]);
      rows.add(dq, ds, k, key);
    }
    EACH(r, DEPTH) {
      const Index query = rows.first + my_row(r);
      a.matrix(DQ, head).write(query, dq[r], a.scale);
      if (query < a.queries && my_column(0) == 0) a.mean(head, query) = mean[r];
    }
  });
}

#else

// Gives dk and dv. Its patches are transposed: a row is a key, and a column a query.
KERNEL BOUNDS attention_keys(const Arguments a) {
  each_task<true>(a, [&](Index head, Rows rows, Index) {
    const Matrix q = a.matrix(Q, head), dy = a.matrix(DY, head);
    Sums<KEY_WIDTH> dk = {};
    Sums<VALUE_WIDTH> dv = {};
    const Index begin = a.causal ? rows.first * Index(a.shared_heads.value) : 0;
    for (Index query = begin; query < q.rows; query += SIDE) {
      Patch p, ds;
      rows.dot(p, a.matrix(K, head), q, query);
      Place<true>{a, head, rows.first, query}.to_scores(p);
      EACH(c, COLUMNS) {
        const Real log_sum = log_sum_of(a, head, query + my_column(c));
        EACH(r, DEPTH) p[r][c] = weight(p[r][c], log_sum);
      }
      rows.add(dv, p, dy, query);
      rows.dot(ds, a.matrix(V, head), dy, query);
      EACH(c, COLUMNS) {
        const Real mean = a.mean(head, min(query + my_column(c), q.rows - 1));
        EACH(r, DEPTH) ds[r][c] = p[r][c] * (ds[r][c] - mean);
      }
      rows.add(dk, ds, q, query);
    }
    EACH(r, DEPTH) {
      a.matrix(DK, head).write(rows.first + my_row(r), dk[r], a.scale);
      a.matrix(DV, head).write(rows.first + my_row(r), dv[r], 1);
    }
  });
}

#endif
#endif
