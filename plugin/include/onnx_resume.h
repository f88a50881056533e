/* onnx-resume's C interface.
 *
 * Versions   Functions are only ever added within one ONNX_RESUME_ABI_VERSION, which is also the library's soname.
 * Errors     A function returns ONNX_RESUME_OK or another code. After a failure its outputs are untouched, and
 *            onnx_resume_last_error() gives the cause and the remedy. Nothing is thrown.
 * Ownership  The caller frees each handle that it gets with that handle's free function, which also takes NULL.
 *            A handle stays valid when the one that it was made from is freed.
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

uint32_t onnx_resume_abi_version(void);
const char* onnx_resume_version(void);
/* Of this thread's last failure. It lasts until the thread's next one. */
const char* onnx_resume_last_error(void);
/* If you handle SIGINT, it then also ends a step or a prediction on the main thread, after the present operator. */
void onnx_resume_interrupt_on_sigint(void);

/* Describing a run. */

OnnxResumeStatus onnx_resume_builder_create(OnnxResumeBuilder** builder);
void onnx_resume_builder_free(OnnxResumeBuilder* builder);
OnnxResumeStatus onnx_resume_builder_add_parameter(OnnxResumeBuilder* builder, const char* name, const DLTensor* value);
/* `optimizer` is what the command's --optimizer takes, such as "adamw:lr=1e-3", or that JSON as text.
 * A parameter that is in no group is frozen. */
OnnxResumeStatus onnx_resume_builder_add_group(OnnxResumeBuilder* builder, const char* optimizer,
                                               const char* const* parameters, size_t count);
/* Every slot of the parameter's rule must be given, unless the step is 0. */
OnnxResumeStatus onnx_resume_builder_add_slot(OnnxResumeBuilder* builder, const char* parameter, const char* slot,
                                              const DLTensor* value);
/* The number of updates so far. */
OnnxResumeStatus onnx_resume_builder_set_step(OnnxResumeBuilder* builder, int64_t step);
/* An ONNX model whose initializers are the parameters, by name or by value, and what the command's --loss takes.
 * Without this, the run has no forward graph, and its steps take gradients. */
OnnxResumeStatus onnx_resume_builder_set_graph(OnnxResumeBuilder* builder, const char* path, const char* loss);
OnnxResumeStatus onnx_resume_builder_finish(const OnnxResumeBuilder* builder, OnnxResumeRun** run);

/* Getting a run in other ways. */

/* As the command `export`. `options` is NULL or a JSON object with its options, such as {"clip_global_norm": 1}. */
OnnxResumeStatus onnx_resume_run_export(const char* checkpoint, const char* options, OnnxResumeRun** run);
/* From a framework's live state, in the JSON that docs/c-interface.md describes. */
OnnxResumeStatus onnx_resume_run_gather(const char* state, const OnnxResumeTensor* tensors, size_t count,
                                        const char* options, OnnxResumeRun** run);
/* These verify the checksums, and copy the bytes or the tensors of the answer to "parts". A data file is not copied:
 * once it has been overwritten in place, a call that needs its values fails. */
OnnxResumeStatus onnx_resume_run_load(const char* path, OnnxResumeRun** run);
OnnxResumeStatus onnx_resume_run_from_bytes(const void* bytes, size_t size, OnnxResumeRun** run);
OnnxResumeStatus onnx_resume_run_from_parts(const OnnxResumeTensor* parts, size_t count, OnnxResumeRun** run);
/* The same run with other values for the named weights, slots and counters. It copies all that is borrowed. */
OnnxResumeStatus onnx_resume_run_update(const OnnxResumeRun* run, const OnnxResumeTensor* state, size_t count,
                                        OnnxResumeRun** updated);
/* The same run with the `changes` to its optimizer that docs/c-interface.md lists, as JSON. Unless `forward` is NULL,
 * the result has that run's model and loss. */
OnnxResumeStatus onnx_resume_run_revise(const OnnxResumeRun* run, const OnnxResumeRun* forward, const char* changes,
                                        OnnxResumeRun** revised);
/* As the command `merge`. `weights` may be NULL, and then all count the same. The result has its own memory. */
OnnxResumeStatus onnx_resume_run_merge(const OnnxResumeRun* const* runs, const double* weights, size_t count,
                                       OnnxResumeRun** merged);
void onnx_resume_run_free(OnnxResumeRun* run);

/* Using a run. */

/* The first refuses to replace a file that is no run, a trained run with an earlier export, and any file with a run
 * that has diverged. */
OnnxResumeStatus onnx_resume_run_save(const OnnxResumeRun* run, const char* path);
OnnxResumeStatus onnx_resume_run_save_over(const OnnxResumeRun* run, const char* path);
/* The answer's text is the bytes of an ONNX file, which cannot exceed 2 GB. */
OnnxResumeStatus onnx_resume_run_to_bytes(const OnnxResumeRun* run, OnnxResumeAnswer** answer);
/* Copies a weight, a slot ("<weight>/<slot>") or a counter ("step") into a tensor of its shape, with any strides. That
 * has the same type, or is a wider float. */
OnnxResumeStatus onnx_resume_run_read(const OnnxResumeRun* run, const char* name, DLTensor* destination);
/* Questions and answers are JSON with tensors beside it; docs/c-interface.md lists them. `arguments` may be NULL. */
OnnxResumeStatus onnx_resume_run_ask(const OnnxResumeRun* run, const char* question, const char* arguments,
                                     const OnnxResumeTensor* tensors, size_t count, OnnxResumeAnswer** answer);

/* What these return belongs to the answer, and is read-only. `size` may be NULL. A tensor is NULL past the
 * last, and if it cannot be read. */
const char* onnx_resume_answer_text(const OnnxResumeAnswer* answer, size_t* size);
size_t onnx_resume_answer_tensor_count(const OnnxResumeAnswer* answer);
const OnnxResumeTensor* onnx_resume_answer_tensor(OnnxResumeAnswer* answer, size_t index);
void onnx_resume_answer_free(OnnxResumeAnswer* answer);

/* Stepping a run. */

/* It copies the state. 0 threads means one for each core. `dropout` is 0, 1, or ONNX_RESUME_DROPOUT_AS_BEFORE, which
 * keeps it off if the run was last trained so. */
OnnxResumeStatus onnx_resume_trainer_create(const OnnxResumeRun* run, int threads, int dropout,
                                            OnnxResumeTrainer** trainer);
void onnx_resume_trainer_free(OnnxResumeTrainer* trainer);
/* `batch` has the inputs and targets by name, or "gradient/<weight>" for each weight of a run without a graph.
 * It is borrowed only during the call. `loss` may be NULL. It fails, and changes nothing, if one of the run's checks
 * does not hold, or if the loss or the update is not finite. A dynamic loss scale skips such a step instead. If that
 * does not help, the call fails and also undoes the steps that were skipped in a row. */
OnnxResumeStatus onnx_resume_trainer_step(OnnxResumeTrainer* trainer, const OnnxResumeTensor* batch, size_t count,
                                          double* loss);
/* A copy of the present state. */
OnnxResumeStatus onnx_resume_trainer_snapshot(const OnnxResumeTrainer* trainer, OnnxResumeRun** run);

/* Comparing a run with your own model. docs/c-interface.md has the JSON and the tensors. */

/* The run's step up to its gradients, with random numbers that you give. It borrows the run's weights. */
OnnxResumeStatus onnx_resume_probe_create(const OnnxResumeRun* run, const char* options, int threads,
                                          OnnxResumeProbe** probe);
void onnx_resume_probe_free(OnnxResumeProbe* probe);
/* The answer's tensors last until the probe's next step or its end. */
OnnxResumeStatus onnx_resume_probe_step(OnnxResumeProbe* probe, const OnnxResumeTensor* tensors, size_t count,
                                        OnnxResumeAnswer** answer);
/* The same run with a record of what you have proved, and with the axes fixed that you have not. */
OnnxResumeStatus onnx_resume_run_record_proof(const OnnxResumeRun* run, const char* proof, OnnxResumeRun** proved);

/* Extending the library. Functions are in ONNX's text syntax, with bodies of standard operators. */

/* Makes `name` an optimizer, as in "name:lr=0.1,beta=0.9". Each slot has its weight's shape, and starts at 0.
 * The function's inputs are found by name: weight, gradient, learning_rate, count (int64, the updates before this
 * one), each slot, and any others as hyperparameters. Its outputs are the next weight and then the next slots.
 * A run holds the function, so it continues where the rule is not registered. */
OnnxResumeStatus onnx_resume_register_rule(const char* name, const char* const* slots, size_t count,
                                           const char* function);
/* The function's inputs are the node's inputs, its outputs, and the gradients of its outputs. Its outputs are the
 * gradients of the node's first inputs. The default domain is "". */
OnnxResumeStatus onnx_resume_register_gradient(const char* domain, const char* op, const char* function);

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
