"""The TensorFlow counterparts of utils/array_ops.py, and two helpers for building graphs."""

import functools

import tensorflow as tf

exp = tf.exp
log = tf.math.log
where = tf.where
minimum = tf.minimum
maximum = tf.maximum
reshape = tf.reshape
reduce_any = tf.reduce_any
reduce_max = functools.partial(tf.reduce_max, axis=-1)
reduce_sum = functools.partial(tf.reduce_sum, axis=-1)
cumsum = functools.partial(tf.cumsum, axis=-1)
argmax = functools.partial(tf.argmax, axis=-1, output_type=tf.int32)
cast = tf.cast
gather = tf.gather
gather_per_row = functools.partial(tf.gather, batch_dims=1)
top_k = tf.math.top_k
cond = tf.cond
while_loop = tf.while_loop


def find_first_true(mask: tf.Tensor) -> tf.Tensor:
    return argmax(tf.cast(mask, tf.int32))


def pad_columns(values: tf.Tensor, count: int) -> tf.Tensor:
    return tf.pad(values, [[0, 0], [0, count]])


def segment_sum(values: tf.Tensor, segment_ids: tf.Tensor, segment_count: tf.Tensor) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(tf.cast(values, tf.float64), segment_ids, segment_count)


def create_dynamic_array(dtype: tf.DType, *row_shape: int) -> tf.TensorArray:
    """Returns an array to which each loop iteration appends any number of rows, to `concat` at the end."""
    array = tf.TensorArray(dtype, 0, dynamic_size=True, infer_shape=False, element_shape=[None, *row_shape])
    # In eager mode, an array without elements cannot be concatenated.
    return array.write(0, tf.zeros([0, *row_shape], dtype))


def create_lookup_table(ids: dict[bytes, int]) -> tf.lookup.StaticHashTable:
    """Returns a table that maps each key of `ids` to its value, and any other string to -1."""
    entries = tf.lookup.KeyValueTensorInitializer(tf.constant(list(ids)), tf.constant(list(ids.values())))
    return tf.lookup.StaticHashTable(entries, default_value=-1)
