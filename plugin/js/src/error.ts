/** A refusal. Its message has the cause and the remedy. */
export class ResumeError extends Error {
  override name = "ResumeError";
}

export function refuse(message: string, cause?: unknown): never {
  throw new ResumeError(message, { cause });
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
