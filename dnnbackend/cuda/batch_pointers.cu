// Lists the address of each matrix in a batch: first those of a, then of b, then of y.

struct Arguments {
  Axes<3> batch;  // with strides in bytes
  char* operands[3];
  char** pointers;
};

KERNEL batch_pointers(Arguments p) {
  for (Index item = first_item(); item < p.batch.count; item += item_step()) {
    Index offsets[3] = {};
    p.batch.advance(offsets, item);
    for (int i = 0; i < 3; ++i) p.pointers[i * p.batch.count + item] = p.operands[i] + offsets[i];
  }
}
