/* onnx-resume's C interface.
 *
 * Libraries  libonnx_resume has every function. libonnx_resume_lite has those up to the line "The full library".
 *            A program uses one of the two.
 * Versions   Within one ONNX_RESUME_ABI_VERSION, which is also the soname, functions are only added and no struct
 *            changes. That number is the package's major version plus 1.
 * Errors     A function returns ONNX_RESUME_OK or another code. After a failure its outputs are untouched, and
 *            onnx_resume_last_error() gives the cause and the remedy. Nothing is thrown.
 * Ownership  The caller frees each handle that it gets with that handle's free function, which also takes NULL.
 *            A handle stays valid when the one that it was made from is freed.
 * Structs    Start from zeros: a field that is 0 or NULL has its default. The library copies what it keeps.
 * Names      docs/support.md lists the kinds of rules, schedules and so on, each with its settings.
 * Strings    They are UTF-8 and end in NUL. The library copies those that it keeps.
 * Tensors    They are DLPack tensors in CPU memory, with any strides that are not negative. The library borrows
 *            their data: unless a function says that it copies, the data must stay as it is for as long as any
 *            handle made from it lives.
 * Threads    A run and an answer never change, so any number of threads may use one at once. A trainer takes its
 *            threads' calls in turn. A builder or a probe belongs to one thread at a time. Register rules and
 *            gradients before other threads use the library.
 * Processes  fork() waits for the calls under way, and the child may use every handle but a probe. exit() on the main
 *            thread waits too, and later calls from other threads fail. An atexit handler may take a snapshot, save
 *            a run and free handles.
 */
#ifndef ONNX_RESUME_H
#define ONNX_RESUME_H

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ONNX_RESUME_ABI_VERSION 1

typedef enum {
  ONNX_RESUME_OK = 0,
  ONNX_RESUME_INVALID = 1,     /* The input is whole, but wrong or not enough. */
  ONNX_RESUME_CORRUPT = 2,     /* The input is damaged. */
  ONNX_RESUME_UNSUPPORTED = 3, /* The input is right, but cannot be continued exactly. */
  ONNX_RESUME_FAILED = 4,      /* A file is missing, the disk is full, or memory ran out. */
  ONNX_RESUME_INTERNAL = 5,    /* The library has a bug. */
  ONNX_RESUME_INTERRUPTED = 6  /* Only after onnx_resume_interrupt_on_sigint. The call may be repeated. */
} OnnxResumeStatus;

#define ONNX_RESUME_DROPOUT_AS_BEFORE (-1)

typedef struct OnnxResumeRun OnnxResumeRun;
typedef struct OnnxResumeBuilder OnnxResumeBuilder;
typedef struct OnnxResumeTrainer OnnxResumeTrainer;
typedef struct OnnxResumeProbe OnnxResumeProbe;
typedef struct OnnxResumeAnswer OnnxResumeAnswer;

typedef struct {
  const char* name;
  DLTensor tensor;
} OnnxResumeTensor;

/* Optimizers, as a host describes them and as a run lists them. */

enum {
  ONNX_RESUME_FLAG = 1, /* In `integer`. */
  ONNX_RESUME_INTEGER = 2,
  ONNX_RESUME_NUMBER = 3,
  ONNX_RESUME_TEXT = 4,
  ONNX_RESUME_NUMBERS = 5,
  ONNX_RESUME_ANY = 6 /* Only for onnx_resume_run_adapt. */
};

typedef struct {
  const char* name;
  int32_t type; /* It says which field has the value. An integer and a whole number stand for each other. */
  int64_t integer;
  double number;
  const char* text;
  const double* numbers;
  size_t number_count;
} OnnxResumeSetting;

/* A rule (perhaps a registered one), a schedule, a step around a rule, or a constraint. */
typedef struct {
  const char* kind;
  const OnnxResumeSetting* settings;
  size_t setting_count;
} OnnxResumeSpec;

/* A number that may change during training: `base`, passed through each schedule in turn. */
typedef struct {
  double base;
  const OnnxResumeSpec* schedules;
  size_t schedule_count;
  int64_t known_before; /* Of a learning rate: if above 0, a step fails from this count on. */
} OnnxResumeScheduled;

typedef struct {
  const char* name; /* A number among the rule's settings, such as "beta1". */
  OnnxResumeScheduled value;
} OnnxResumeScheduledSetting;

/* Schedules see the count (counter * stride + offset) / period, rounded down. The counter is the optimizer's count, or
 * with `counts_batches` the run's step. Both move with each batch, so under "accumulate" set `period` to its `batches`
 * for a schedule that moves with each update. */
typedef struct {
  int64_t period;
  int64_t stride;
  int64_t offset;
  int32_t counts_batches;
} OnnxResumeClock;

typedef struct {
  const char* name;
  OnnxResumeSpec rule;
  OnnxResumeScheduled learning_rate;
  const char* weight_decay_kind; /* NULL for none, "coupled" as in SGD, "rate_scaled" as in AdamW, or "plain". */
  OnnxResumeScheduled weight_decay;
  const char* const* weights;
  size_t weight_count;
  const OnnxResumeScheduledSetting* scheduled_settings;
  size_t scheduled_setting_count;
  const OnnxResumeClock* clock; /* NULL for a period and a stride of 1. */
  int32_t maximize;
} OnnxResumeGroup;

typedef struct {
  const char* name;
  DLDataType dtype;
  int32_t ndim;         /* -1 if a graph does not say. */
  const int64_t* shape; /* -1 for an extent that may vary. */
} OnnxResumeTensorInfo;

/* Groups that share a count, and the steps around their rules. */
typedef struct {
  const char* name;
  const OnnxResumeSpec* transforms; /* Those steps in order, such as "accumulate" and then "clip_global_norm". */
  size_t transform_count;
  const OnnxResumeGroup* groups;
  size_t group_count;
  /* A builder ignores the rest. */
  int64_t count;                     /* Of the batches that it has taken. */
  const OnnxResumeTensorInfo* state; /* Each is the tensor "<optimizer>/state/<name>". */
  size_t state_count;
} OnnxResumeOptimizer;

typedef struct {
  double scale;
  int64_t growth_steps; /* 0 for a static scale, which needs nothing more. */
  int64_t good_steps;
  double growth_factor;
  double backoff_factor;
  double minimum;
  int32_t counts_skipped_steps;
} OnnxResumeLossScale;

typedef struct {
  OnnxResumeTensorInfo value;
  const char* layout;                /* "" unless a host has said it. */
  const OnnxResumeTensorInfo* slots; /* Each is the tensor "<weight>/<name>". */
  size_t slot_count;
  const OnnxResumeSpec* constraint; /* Or NULL. */
  int64_t missed_updates;           /* How far the count that its rule sees is behind its optimizer's. */
  int32_t is_updated_by_rows;       /* As TensorFlow updates an embedding. */
} OnnxResumeWeight;

typedef struct {
  int64_t step;
  const OnnxResumeWeight* weights; /* One that is in no group is frozen, or is a statistic. */
  size_t weight_count;
  const OnnxResumeOptimizer* optimizers; /* Every setting that has a default is listed. */
  size_t optimizer_count;
  const OnnxResumeLossScale* loss_scale; /* Or NULL. */
  const OnnxResumeTensorInfo* inputs;
  size_t input_count;
  const OnnxResumeTensorInfo* targets;
  size_t target_count;
  const OnnxResumeTensorInfo* outputs;
  size_t output_count;
  int32_t optimizers_say_all; /* If not, another program has written an update that only the graph describes. */
} OnnxResumeDescription;

uint32_t onnx_resume_abi_version(void);
const char* onnx_resume_version(void);
/* Of this thread's last failure. It lasts until the thread's next one. */
const char* onnx_resume_last_error(void);

/* Listing a host's weights and optimizers. The same list saves them and restores them. */

OnnxResumeStatus onnx_resume_builder_create(OnnxResumeBuilder** builder);
void onnx_resume_builder_free(OnnxResumeBuilder* builder);
/* A parameter that is in no group is frozen, or is a statistic. */
OnnxResumeStatus onnx_resume_builder_add_parameter(OnnxResumeBuilder* builder, const char* name, const DLTensor* value);
/* What its axes mean, with a letter for each: o for outputs, i for inputs and s for a spatial axis. So the matrix of
 * x * W is "io", and a kernel for images with their channels last is "ssio". An embedding is "table". */
OnnxResumeStatus onnx_resume_builder_set_layout(OnnxResumeBuilder* builder, const char* parameter, const char* layout);
OnnxResumeStatus onnx_resume_builder_set_constraint(OnnxResumeBuilder* builder, const char* parameter,
                                                    const OnnxResumeSpec* constraint);
/* Call it once for each optimizer, after adding its parameters. They are called "optimizer", "optimizer_1" and so on,
 * and the groups of the first "optimizer", "optimizer/group_1" and so on, unless you name them. */
OnnxResumeStatus onnx_resume_builder_add_optimizer(OnnxResumeBuilder* builder, const OnnxResumeOptimizer* optimizer);
/* The short way to add a group to "optimizer". `optimizer` is what the command's --optimizer takes, such as
 * "adamw:lr=1e-3,beta2=0.95", or that JSON as text. */
OnnxResumeStatus onnx_resume_builder_add_group(OnnxResumeBuilder* builder, const char* optimizer,
                                               const char* const* parameters, size_t count);
/* Every slot of the parameter's rule must be given, unless the step is 0. */
OnnxResumeStatus onnx_resume_builder_add_slot(OnnxResumeBuilder* builder, const char* parameter, const char* slot,
                                              const DLTensor* value);
/* State of a whole optimizer, which is the first if `optimizer` is NULL. The key "count" takes an int64 scalar, for an
 * optimizer whose count is not the step. */
OnnxResumeStatus onnx_resume_builder_add_state(OnnxResumeBuilder* builder, const char* optimizer, const char* key,
                                               const DLTensor* value);
/* The number of batches so far. Without "accumulate", each is an update. */
OnnxResumeStatus onnx_resume_builder_set_step(OnnxResumeBuilder* builder, int64_t step);
OnnxResumeStatus onnx_resume_builder_set_loss_scale(OnnxResumeBuilder* builder, const OnnxResumeLossScale* loss_scale);
/* An ONNX model whose initializers are the parameters, by name or by value, and what the command's --loss takes.
 * Without this, the run has no forward graph, and its steps take gradients. */
OnnxResumeStatus onnx_resume_builder_set_graph(OnnxResumeBuilder* builder, const char* path, const char* loss);
/* It copies the bytes. */
OnnxResumeStatus onnx_resume_builder_set_graph_bytes(OnnxResumeBuilder* builder, const void* bytes, size_t size,
                                                     const char* loss);
OnnxResumeStatus onnx_resume_builder_finish(const OnnxResumeBuilder* builder, OnnxResumeRun** run);

/* Writes the run's state into every tensor that the builder lists, in the host's layouts and in the form of its rules.
 * It refuses, and writes nothing, unless the optimizers that the builder lists would take the run's own steps. It does
 * not compare the models. `step` is the optimizers' count or, if the builder lists each count, the run's step. */
OnnxResumeStatus onnx_resume_builder_restore(const OnnxResumeBuilder* builder, const OnnxResumeRun* run, int64_t* step);
/* For a restore, if neither names nor shapes tell which weight or layer is which. */
OnnxResumeStatus onnx_resume_builder_map(OnnxResumeBuilder* builder, const char* in_run, const char* in_host);
/* For a restore into a host without a graph: whether the feature maps that it flattens for a dense layer have their
 * channels first, or else last. */
OnnxResumeStatus onnx_resume_builder_set_channels_first(OnnxResumeBuilder* builder, int channels_first);

/* Getting a run in other ways. */

/* These verify the checksums, and copy the bytes or the tensors of the answer to "parts". A data file is not copied:
 * once it has been overwritten in place, a call that needs its values fails. */
OnnxResumeStatus onnx_resume_run_load(const char* path, OnnxResumeRun** run);
OnnxResumeStatus onnx_resume_run_from_bytes(const void* bytes, size_t size, OnnxResumeRun** run);
OnnxResumeStatus onnx_resume_run_from_parts(const OnnxResumeTensor* parts, size_t count, OnnxResumeRun** run);
/* The same run with other values for the named weights, slots and counters. It copies all that is borrowed. */
OnnxResumeStatus onnx_resume_run_update(const OnnxResumeRun* run, const OnnxResumeTensor* state, size_t count,
                                        OnnxResumeRun** updated);
/* As the command `merge`. `weights` may be NULL, and then all count the same. The result has its own memory. */
OnnxResumeStatus onnx_resume_run_merge(const OnnxResumeRun* const* runs, const double* weights, size_t count,
                                       OnnxResumeRun** merged);
/* The same run with only the kinds that are `implemented`, and with its state in their form; or a refusal that says how
 * the two differ. A setting that a spec gives is fixed at that value, unless its type is ONNX_RESUME_ANY. Of those that
 * it leaves out, a required one may have any value, and any other is at its default. List the kinds of weight decay
 * too. A host that calls onnx_resume_run_value before each update lists "any_schedule" for the learning rate, and
 * "scheduled_settings" for the other numbers. One that can maximize lists "maximize". */
OnnxResumeStatus onnx_resume_run_adapt(const OnnxResumeRun* run, const OnnxResumeSpec* implemented, size_t count,
                                       OnnxResumeRun** adapted);
/* The same run with a record of what you have proved, and with the axes fixed that you have not. */
OnnxResumeStatus onnx_resume_run_record_proof(const OnnxResumeRun* run, const char* proof, OnnxResumeRun** proved);
void onnx_resume_run_free(OnnxResumeRun* run);

/* Using a run. */

/* The first refuses to replace a file that is no run, a trained run with an earlier export, and any file with a run
 * that has diverged. */
OnnxResumeStatus onnx_resume_run_save(const OnnxResumeRun* run, const char* path);
OnnxResumeStatus onnx_resume_run_save_over(const OnnxResumeRun* run, const char* path);
/* The answer's text is the bytes of an ONNX file, which cannot exceed 2 GB. */
OnnxResumeStatus onnx_resume_run_to_bytes(const OnnxResumeRun* run, OnnxResumeAnswer** answer);
/* The description belongs to the run. */
OnnxResumeStatus onnx_resume_run_describe(const OnnxResumeRun* run, const OnnxResumeDescription** description);
/* The "learning_rate", the "weight_decay" or a number of the rule, for the batch that many after the next. So 0 gives
 * the present value. A `group` that is NULL is the first. */
OnnxResumeStatus onnx_resume_run_value(const OnnxResumeRun* run, const char* group, const char* setting,
                                       int64_t steps_ahead, double* value);
/* Copies a weight, a slot ("<weight>/<slot>") or a counter ("step") into a tensor of its shape, with any strides. That
 * has the same type, or is a wider float. */
OnnxResumeStatus onnx_resume_run_read(const OnnxResumeRun* run, const char* name, DLTensor* destination);
/* The answer's one tensor is that weight, slot or counter. It is a copy only if it lies in a data file or is borrowed.
 */
OnnxResumeStatus onnx_resume_run_view(const OnnxResumeRun* run, const char* name, OnnxResumeAnswer** answer);
/* As the command `lower`. `dropout` is 0, 1, or ONNX_RESUME_DROPOUT_AS_BEFORE, which keeps it off if the run was last
 * trained so. The answer's text is the bytes of the step, and its tensors are the state. */
OnnxResumeStatus onnx_resume_run_lower(const OnnxResumeRun* run, int dropout, OnnxResumeAnswer** answer);
/* The state goes beside the step. Without `force`, neither replaces a file of another kind. */
OnnxResumeStatus onnx_resume_run_save_lowered(const OnnxResumeRun* run, const char* path, int dropout, int force);

typedef struct {
  const char* name; /* Of an input, or of an axis. */
  const int64_t* sizes;
  size_t rank;
} OnnxResumeShape;
/* The options of the command `lower`. */
typedef struct {
  int dropout;
  int portable;
  const OnnxResumeShape* shapes;
  size_t shape_count;
  const char* path; /* Where to write the step, or NULL. */
  int evaluation;
  int force;
} OnnxResumeLowering;
/* The answer's text is JSON with the step's `operators`, and with `obstacles` if some are not portable. Without a path,
 * its first tensor has the bytes of the step, and the others are the state. */
OnnxResumeStatus onnx_resume_run_lower_with(const OnnxResumeRun* run, const OnnxResumeLowering* lowering,
                                            OnnxResumeAnswer** answer);

/* As the command `convert`, for a config's JSON or its file. The answer's text is JSON with `config` and `differences`.
 */
OnnxResumeStatus onnx_resume_convert(const char* config, const char* dialect, int approximate,
                                     OnnxResumeAnswer** answer);

/* What these return belongs to the answer, and is read-only. `size` may be NULL. A tensor is NULL past the
 * last, and if it cannot be read. */
const char* onnx_resume_answer_text(const OnnxResumeAnswer* answer, size_t* size);
size_t onnx_resume_answer_tensor_count(const OnnxResumeAnswer* answer);
const OnnxResumeTensor* onnx_resume_answer_tensor(OnnxResumeAnswer* answer, size_t index);
void onnx_resume_answer_free(OnnxResumeAnswer* answer);

/* Extending the library. Functions are in ONNX's text syntax, with bodies of standard operators. */

/* A function's inputs are found by name. It may read learning_rate, count (int64, the updates before this one) and each
 * tensor of `state`. Any input that is nothing else is a hyperparameter, which each group must set. */
typedef struct {
  const char* name;
  /* Also reads weight, gradient, each slot, and "next_<state>". Gives the next weight, and then the next slots. */
  const char* update;
  /* A slot is a float of its weight's shape that starts at 0, unless it says more: "row: float32[w0]" has the extent of
   * the weight's first axis, "blocks: int8[?, 64]" has the extent that the host gives it, "scale: float32[] = 1" starts
   * at 1, and "start = weight" starts as the weight. */
  const char* const* slots;
  size_t slot_count;
  /* The state of the whole optimizer. Each is a float32 scalar, unless it says more. */
  const char* const* state;
  size_t state_count;
  /* Optional. It runs first, and also reads weight, gradient and each slot. Its outputs are added up over the weights.
   */
  const char* measure;
  /* Runs once for each update, with the settings of the first group that has the rule. It also reads those sums, by
   * their names. Gives the next `state`. */
  const char* advance;
} OnnxResumeRule;

/* Makes the name a kind of rule. A run holds the functions, so it continues where the rule is not registered. */
OnnxResumeStatus onnx_resume_define_rule(const OnnxResumeRule* rule);
/* The same, for a rule without `state`. */
OnnxResumeStatus onnx_resume_register_rule(const char* name, const char* const* slots, size_t count,
                                           const char* function);
/* The function's inputs are the node's inputs, its outputs, and the gradients of its outputs. Its outputs are the
 * gradients of the node's first inputs. The default domain is "". */
OnnxResumeStatus onnx_resume_register_gradient(const char* domain, const char* op, const char* function);

/* The full library: what needs ONNX Runtime or the readers of checkpoints. */

/* Takes one step of the host's own optimizers, after `step` earlier ones, on the tensors and in place. Those are the
 * trained weights, "gradient/<weight>", "<weight>/<slot>", "<optimizer>/state/<key>" and "<optimizer>/count". They
 * are row-major and small, with the host's ranks and types. It leaves the counts alone, and returns 0 for success. */
typedef int (*OnnxResumeUpdate)(void* context, int64_t step, const OnnxResumeTensor* tensors, size_t count);
/* Refuses unless `update` takes the steps that the builder describes, now and at later counts. A run that is finished
 * afterwards records that. */
OnnxResumeStatus onnx_resume_builder_prove(OnnxResumeBuilder* builder, OnnxResumeUpdate update, void* context);

/* As the command `export`. `options` is NULL or a JSON object with its options, such as {"clip_global_norm": 1}. */
OnnxResumeStatus onnx_resume_run_export(const char* checkpoint, const char* options, OnnxResumeRun** run);
/* From a framework's live state, in the JSON that docs/c-interface.md describes. */
OnnxResumeStatus onnx_resume_run_gather(const char* state, const OnnxResumeTensor* tensors, size_t count,
                                        const char* options, OnnxResumeRun** run);
/* The same run with the `changes` to its optimizer that docs/c-interface.md lists, as JSON. Unless `forward` is NULL,
 * the result has that run's model and loss. */
OnnxResumeStatus onnx_resume_run_revise(const OnnxResumeRun* run, const OnnxResumeRun* forward, const char* changes,
                                        OnnxResumeRun** revised);
/* The answer's tensors are the outputs of the inference model. */
OnnxResumeStatus onnx_resume_run_predict(const OnnxResumeRun* run, const OnnxResumeTensor* inputs, size_t count,
                                         OnnxResumeAnswer** answer);
/* The answer's text is what `diff --json` prints: "[]" if the two are the same. */
OnnxResumeStatus onnx_resume_run_diff(const OnnxResumeRun* a, const OnnxResumeRun* b, double tolerance,
                                      OnnxResumeAnswer** answer);
/* Questions and answers are JSON with tensors beside it; docs/c-interface.md lists them. One is `import`.
 * `arguments` may be NULL. */
OnnxResumeStatus onnx_resume_run_ask(const OnnxResumeRun* run, const char* question, const char* arguments,
                                     const OnnxResumeTensor* tensors, size_t count, OnnxResumeAnswer** answer);

/* Stepping a run. */

/* It copies the state. 0 threads means one for each core. `dropout` is as for onnx_resume_run_lower. */
OnnxResumeStatus onnx_resume_trainer_create(const OnnxResumeRun* run, int threads, int dropout,
                                            OnnxResumeTrainer** trainer);

/* An execution provider of ONNX Runtime. What is NULL or empty has its default, as for the command `train`. */
typedef struct {
  const char* name; /* Such as "cuda" or "webgpu". */
  const char* const* option_keys;
  const char* const* option_values;
  size_t option_count;
  const char* library;                /* The provider's plugin. */
  const char* runtime;                /* The libonnxruntime to use. */
  const char* const* package_folders; /* Where to look for those two among Python's packages. */
  size_t package_folder_count;
} OnnxResumeProvider;
/* The state then stays on the provider's device. It fails if the provider is missing. */
OnnxResumeStatus onnx_resume_trainer_create_on(const OnnxResumeRun* run, const OnnxResumeProvider* provider,
                                               int threads, int dropout, OnnxResumeTrainer** trainer);
/* The answer's text is JSON with the `provider`, the number of `nodes`, how many of each operator are `left_on_cpu`,
 * and `state_on_device`. It is null for the default provider. */
OnnxResumeStatus onnx_resume_trainer_placement(OnnxResumeTrainer* trainer, OnnxResumeAnswer** answer);
/* As the command `eval`, with the present state. The answer's text is JSON with `loss` and any accuracy. */
OnnxResumeStatus onnx_resume_trainer_evaluate(OnnxResumeTrainer* trainer, const OnnxResumeTensor* data, size_t count,
                                              int64_t batch_size, OnnxResumeAnswer** answer);
void onnx_resume_trainer_free(OnnxResumeTrainer* trainer);
/* `batch` has the inputs and targets by name, or "gradient/<weight>" for each weight of a run without a graph.
 * It is borrowed only during the call. `loss` may be NULL. It fails, and changes nothing, if one of the run's checks
 * does not hold, or if the loss or the update is not finite. A dynamic loss scale skips such a step instead. If that
 * does not help, the call fails and also undoes the steps that were skipped in a row. */
OnnxResumeStatus onnx_resume_trainer_step(OnnxResumeTrainer* trainer, const OnnxResumeTensor* batch, size_t count,
                                          double* loss);
/* One update from several batches, as under gradient accumulation. `batches` has `count` tensors in all: those of one
 * batch after the other's. Each loss is multiplied by its one of the `shares`. With NULL, those are the source's, if
 * it was transformers' Trainer, and otherwise 1 / `parts`. */
OnnxResumeStatus onnx_resume_trainer_step_in_parts(OnnxResumeTrainer* trainer, const OnnxResumeTensor* batches,
                                                   size_t count, size_t parts, const double* shares, double* loss);
/* A copy of the present state. */
OnnxResumeStatus onnx_resume_trainer_snapshot(const OnnxResumeTrainer* trainer, OnnxResumeRun** run);
/* If you handle SIGINT, it then also ends a step or a prediction on the main thread, after the present operator. */
void onnx_resume_interrupt_on_sigint(void);

/* Comparing a run with your own model. docs/c-interface.md has the JSON and the tensors. */

/* The run's step up to its gradients, with random numbers that you give. It borrows the run's weights. */
OnnxResumeStatus onnx_resume_probe_create(const OnnxResumeRun* run, const char* options, int threads,
                                          OnnxResumeProbe** probe);
void onnx_resume_probe_free(OnnxResumeProbe* probe);
/* The answer's tensors last until the probe's next step or its end. */
OnnxResumeStatus onnx_resume_probe_step(OnnxResumeProbe* probe, const OnnxResumeTensor* tensors, size_t count,
                                        OnnxResumeAnswer** answer);

/* Loads a shared library and calls its onnx_resume_plugin_init, as the command's --plugin does. */
OnnxResumeStatus onnx_resume_load_plugin(const char* path);
/* A plugin defines this. */
OnnxResumeStatus onnx_resume_plugin_init(void);

/* The command. Returns its exit status. */
int onnx_resume_main(int argc, char** argv);

#ifdef __cplusplus
}
#endif

#endif /* ONNX_RESUME_H */
